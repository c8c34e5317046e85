// Loading the library, and its calls that run no op.

#include "core.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

library_state library;

static void forget_library(void) {
  library.loaded = false;
  library.epoch++;
}

int watch_for_fork(void) {
  if (pthread_atfork(NULL, NULL, forget_library) == 0) return 0;
  PyErr_NoMemory();
  return -1;
}

static void *open_file(PyObject *arguments, const char **function) {
  PyObject *path;
  int flags;
  if (!PyArg_ParseTuple(arguments, "O&i|z", PyUnicode_FSConverter, &path, &flags, function)) return NULL;
  void *opened = dlopen(PyBytes_AsString(path), RTLD_NOW | flags);
  Py_DECREF(path);
  if (opened == NULL) PyErr_Format(PyExc_OSError, "%s", dlerror());
  return opened;
}

static PyObject *load_dependency(PyObject *module, PyObject *arguments) {
  const char *initializer = NULL;
  void *opened = open_file(arguments, &initializer);
  if (opened == NULL) return NULL;
  void (*initialize)(void) = initializer == NULL ? NULL : (void (*)(void))dlsym(opened, initializer);
  if (initialize != NULL) initialize();
  Py_RETURN_NONE;
}

static PyObject *load(PyObject *module, PyObject *arguments) {
  const char *unused;
  void *opened = open_file(arguments, &unused);
  if (opened == NULL) return NULL;
#define FIND_FUNCTION(name) \
  library.rdram_##name = dlsym(opened, "rdram_" #name); \
  if (library.rdram_##name == NULL) return PyErr_Format(PyExc_OSError, "%s", dlerror());
  LIBRARY_FUNCTIONS(FIND_FUNCTION)
  library.loaded = true;
  Py_RETURN_NONE;
}

static PyObject *is_loaded(PyObject *module, PyObject *nothing) { return PyBool_FromLong(library.loaded); }

static PyObject *pause_for_fork(PyObject *module, PyObject *nothing) {
  if (library.loaded) WITHOUT_GIL(library.rdram_private_pause_for_fork());
  Py_RETURN_NONE;
}

static PyObject *resume_after_fork(PyObject *module, PyObject *nothing) {
  if (library.loaded) library.rdram_private_resume_after_fork();
  Py_RETURN_NONE;
}

static PyObject *is_global(PyObject *module, PyObject *arguments) {
  const char *symbol;
  if (!PyArg_ParseTuple(arguments, "s", &symbol)) return NULL;
  return PyBool_FromLong(dlsym(RTLD_DEFAULT, symbol) != NULL);
}

// conda-forge's Python has no os.memfd_create.
static PyObject *memory_file(PyObject *module, PyObject *arguments) {
  const char *name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return NULL;
  int fd = memfd_create(name, MFD_CLOEXEC);
  return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

// More than rdram.h has.
enum { MAX_OPTIONS = 32 };

static PyObject *connect_client(PyObject *module, PyObject *arguments) {
  const char *addresses, *options[MAX_OPTIONS + 1] = {NULL};
  PyObject *given;
  long long timeout_ms;
  if (!PyArg_ParseTuple(arguments, "sO!L", &addresses, &PyTuple_Type, &given, &timeout_ms)) return NULL;
  if (!library.loaded) return raise_message(RDRAM_FORKED, "");
  if (PyTuple_Size(given) > MAX_OPTIONS) return raise_message(RDRAM_INVALID, "too many options");
  for (Py_ssize_t i = 0; i < PyTuple_Size(given); i++) {
    options[i] = PyBytes_AsString(PyTuple_GetItem(given, i));
    if (options[i] == NULL) return NULL;
  }
  rdram_handle client;
  rdram_status status;
  WITHOUT_GIL(status = library.rdram_connect(addresses, options, timeout_ms, &client));
  if (status != RDRAM_OK) return raise_status(status);
  handle *connected = new_handle(client);
  if (connected != NULL) connected->timeout_ms = timeout_ms;
  return (PyObject *)connected;
}

static PyObject *path(PyObject *module, PyObject *object) {
  rdram_handle client;
  if (!number_of(object, &client)) return NULL;
  char text[1024];
  rdram_status status;
  WITHOUT_GIL(status = library.rdram_path(client, text, sizeof text));
  return status == RDRAM_OK ? text_of(text) : raise_status(status);
}

static PyObject *alloc(PyObject *module, PyObject *arguments) {
  rdram_handle client, buffer;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(arguments, "O&n", number_of, &client, &size)) return NULL;
  void *data;
  rdram_status status;
  WITHOUT_GIL(status = library.rdram_alloc(client, (size_t)size, &data, &buffer));
  if (status != RDRAM_OK) return raise_status(status);
  handle *owner = new_handle(buffer);
  if (owner == NULL) return NULL;
  owner->data = data;
  owner->size = (size_t)size;
  return (PyObject *)owner;
}

static PyObject *register_memory(PyObject *module, PyObject *arguments) {
  rdram_handle client;
  PyObject *buffer;
  if (!PyArg_ParseTuple(arguments, "O&O", number_of, &client, &buffer)) return NULL;
  handle *owner = new_handle(0);
  if (owner == NULL) return NULL;
  if (borrow(buffer, true, &owner->registered) == 0) {
    rdram_status status;
    WITHOUT_GIL(status = library.rdram_register(client, owner->registered.data, owner->registered.size, &owner->number));
    if (status == RDRAM_OK) return (PyObject *)owner;
    raise_status(status);
  }
  Py_DECREF(owner);
  return NULL;
}

PyMethodDef library_functions[] = {
    {"load", load, METH_VARARGS},
    {"load_dependency", load_dependency, METH_VARARGS},
    {"is_loaded", is_loaded, METH_NOARGS},
    {"pause_for_fork", pause_for_fork, METH_NOARGS},
    {"resume_after_fork", resume_after_fork, METH_NOARGS},
    {"is_global", is_global, METH_VARARGS},
    {"memory_file", memory_file, METH_VARARGS},
    {"connect", connect_client, METH_VARARGS},
    {"path", path, METH_O},
    {"alloc", alloc, METH_VARARGS},
    {"register", register_memory, METH_VARARGS},
    {NULL},
};
