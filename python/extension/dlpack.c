// Reads a DLPack capsule. It is not marked as used, so it frees its tensor when it is itself freed.

#include "core.h"

// These two follow DLPack's ABI, of major version 1 and before.
typedef struct {
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} tensor;

typedef struct {
  uint32_t major, minor;
  void *manager, *deleter;
  uint64_t flags;
  tensor tensor;
} versioned_tensor;

static PyObject *describe(const tensor *t, uint64_t flags) {
  int64_t count = 1;
  bool in_order = true;
  for (int axis = t->ndim - 1; axis >= 0; axis--) {
    in_order &= t->strides == NULL || t->shape[axis] == 1 || t->strides[axis] == count;
    count *= t->shape[axis];
  }
  unsigned long long address = (uintptr_t)t->data + t->byte_offset;
  PyObject *contiguous = in_order || count == 0 ? Py_True : Py_False;
  return Py_BuildValue("KLiiKO", address, (long long)count, t->bits * t->lanes, t->device_type, (unsigned long long)flags, contiguous);
}

static PyObject *read_dlpack(PyObject *module, PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) return describe(PyCapsule_GetPointer(capsule, "dltensor"), 0);
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const versioned_tensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (versioned->major == 1) return describe(&versioned->tensor, versioned->flags);
  }
  Py_RETURN_NONE;
}

PyMethodDef dlpack_functions[] = {{"read_dlpack", read_dlpack, METH_O}, {NULL}};
