// A handle of the library, which is released once it is garbage.

#include "core.h"

PyTypeObject *handle_type;

bool release_number(rdram_handle number, uint64_t epoch) {
  if (!Py_IsInitialized()) return false;
  if (number != 0 && epoch == library.epoch) WITHOUT_GIL(library.rdram_release(number));
  return true;
}

handle *new_handle(rdram_handle number) {
  handle *self = (handle *)PyType_GenericAlloc(handle_type, 0);
  if (self == NULL) {
    release_number(number, library.epoch);
    return NULL;
  }
  self->number = number;
  self->epoch = library.epoch;
  return self;
}

int number_of(PyObject *object, rdram_handle *number) {
  if (Py_TYPE(object) != handle_type) {
    PyErr_SetString(PyExc_TypeError, "expected a handle");
    return 0;
  }
  // The child's library uses the same numbers for other things.
  if (((handle *)object)->epoch != library.epoch) {
    raise_message(RDRAM_FORKED, "");
    return 0;
  }
  // A released number stays, so that the library says that it is closed.
  *number = ((handle *)object)->number;
  return 1;
}

static void release(handle *self) {
  if (self->released) return;
  self->released = true;
  if (!release_number(self->number, self->epoch)) return;
  give_back(&self->registered);
  Py_CLEAR(self->kept);
}

static PyObject *handle_close(handle *self, PyObject *nothing) {
  // Memory that has been exported lasts until nothing refers to it.
  if (self->data == NULL) release(self);
  Py_RETURN_NONE;
}

static PyObject *handle_set_timeout(handle *self, PyObject *milliseconds) {
  self->timeout_ms = PyLong_AsLongLong(milliseconds);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void handle_dealloc(handle *self) {
  release(self);
  free_object((PyObject *)self);
}

static int handle_get_buffer(handle *self, Py_buffer *view, int flags) {
  static char nothing;
  return PyBuffer_FillInfo(view, (PyObject *)self, self->data == NULL ? &nothing : self->data, (Py_ssize_t)self->size, self->read_only, flags);
}

static PyObject *handle_is_inherited(handle *self, void *closure) { return PyBool_FromLong(self->epoch != library.epoch); }

static PyMethodDef methods[] = {
    {"close", (PyCFunction)handle_close, METH_NOARGS},
    {"set_timeout", (PyCFunction)handle_set_timeout, METH_O},
    {NULL},
};

PyType_Spec handle_spec = {
    .name = "remotedram._core.Handle",
    .basicsize = sizeof(handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){
        {Py_tp_dealloc, handle_dealloc},
        {Py_bf_getbuffer, handle_get_buffer},
        {Py_tp_methods, methods},
        {Py_tp_getset, (PyGetSetDef[]){{"is_inherited", (getter)handle_is_inherited}, {NULL}}},
        {0},
    },
};
