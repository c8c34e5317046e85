// Finds the memory of keys and values, and keeps it in place during a call.

#include "core.h"

// The Python function for what is no plain buffer.
static PyObject *locator;

static PyObject *set_locator(PyObject *module, PyObject *function) {
  Py_XDECREF(locator);
  locator = Py_NewRef(function);
  Py_RETURN_NONE;
}

static int borrow_buffer(PyObject *buffer, int flags, borrowed *out) {
  if (PyObject_GetBuffer(buffer, &out->view, PyBUF_C_CONTIGUOUS | flags) < 0) return -1;
  out->data = out->view.buf;
  out->size = (size_t)out->view.len;
  out->memory = RDRAM_MEMORY_HOST;
  return 0;
}

// The locator gives either a buffer that is safe whatever its format, or the address, size, type and owner of some memory.
static int borrow_located(PyObject *buffer, bool writable, borrowed *out) {
  PyObject *located = PyObject_CallFunctionObjArgs(locator, buffer, writable ? Py_True : Py_False, NULL);
  if (located == NULL) return -1;
  if (!PyTuple_CheckExact(located)) {
    int failed = borrow_buffer(located, writable ? PyBUF_WRITABLE : 0, out);
    Py_DECREF(located);
    return failed;
  }
  unsigned long long address, size, memory;
  PyObject *owner;
  if (!PyArg_ParseTuple(located, "KKKO", &address, &size, &memory, &owner)) {
    Py_DECREF(located);
    return -1;
  }
  *out = (borrowed){.data = (void *)(uintptr_t)address, .size = size, .memory = memory, .owner = located};
  return 0;
}

int borrow(PyObject *buffer, bool writable, borrowed *out) {
  out->owner = NULL;
  out->view.obj = NULL;
  if (PyObject_CheckBuffer(buffer)) {
    if (borrow_buffer(buffer, PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0), out) == 0) {
      // "O" may stand for Python objects, whose bytes are only addresses.
      if (out->view.format == NULL || strchr(out->view.format, 'O') == NULL) return 0;
      give_back(out);
    } else if (PyErr_ExceptionMatches(PyExc_Exception)) {
      PyErr_Clear();
    } else {
      return -1;
    }
  }
  return borrow_located(buffer, writable, out);
}

void give_back(borrowed *memory) {
  if (memory->view.obj != NULL) PyBuffer_Release(&memory->view);
  Py_CLEAR(memory->owner);
}

// A device's type stands above "auto", and both above the host's.
uint64_t joint_memory(uint64_t a, uint64_t b) {
  if (a == RDRAM_MEMORY_HOST) return b;
  if (b == RDRAM_MEMORY_HOST) return a;
  return a > b ? a : b;
}

PyObject *borrow_key(PyObject *key, rdram_bytes *out) {
  Py_ssize_t size;
  if (PyUnicode_CheckExact(key) || PyUnicode_Check(key)) {
    out->data = PyUnicode_AsUTF8AndSize(key, &size);
    if (out->data != NULL) {
      out->size = (size_t)size;
      return Py_NewRef(key);
    }
    // A listing gives bytes that are not UTF-8 as surrogates.
    PyErr_Clear();
    key = PyUnicode_AsEncodedString(key, "utf-8", "surrogateescape");
    if (key == NULL) return NULL;
  } else if (PyBytes_Check(key)) {
    Py_INCREF(key);
  } else {
    PyObject *name = PyType_GetName(Py_TYPE(key));
    if (name != NULL) PyErr_Format(PyExc_TypeError, "a key must be str or bytes, not %U", name);
    Py_XDECREF(name);
    return NULL;
  }
  *out = (rdram_bytes){PyBytes_AsString(key), (size_t)PyBytes_Size(key)};
  return key;
}

static PyObject *check_buffer(PyObject *module, PyObject *arguments) {
  PyObject *buffer;
  int writable;
  if (!PyArg_ParseTuple(arguments, "Op", &buffer, &writable)) return NULL;
  borrowed memory = {0};
  if (borrow_buffer(buffer, writable ? PyBUF_WRITABLE : 0, &memory) < 0) return NULL;
  give_back(&memory);
  Py_RETURN_NONE;
}

static PyObject *check_writable(PyObject *module, PyObject *buffer) {
  borrowed memory = {0};
  if (borrow(buffer, true, &memory) < 0) return NULL;
  give_back(&memory);
  Py_RETURN_NONE;
}

static PyObject *address_of(PyObject *module, PyObject *bytes) {
  char *data = PyBytes_AsString(bytes);
  return data == NULL ? NULL : PyLong_FromVoidPtr(data);
}

PyMethodDef borrow_functions[] = {
    {"set_locator", set_locator, METH_O},
    {"check_buffer", check_buffer, METH_VARARGS},
    {"check_writable", check_writable, METH_O},
    {"address_of", address_of, METH_O},
    {NULL},
};
