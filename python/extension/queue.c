// A queue of batches that run in the library's background. It keeps each alive until the library is done with it.

#include "core.h"

typedef struct {
  PyObject_HEAD
  handle *handle;
  int fd;
} queue;

// The handle keeps the batches in flight, in a dict by tag, and so drops them only after its release has waited for them.
static PyObject *batches_of(queue *self, rdram_handle *number) {
  if (!number_of((PyObject *)self->handle, number)) return NULL;
  return self->handle->released ? raise_message(RDRAM_CLOSED, "the queue is closed") : self->handle->kept;
}

static uint64_t tag_of(PyObject *ops) { return (uintptr_t)ops; }

static PyObject *queue_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  if (!library.loaded) return raise_message(RDRAM_FORKED, "");
  rdram_handle number;
  int fd;
  rdram_status status = library.rdram_queue_open(&number, &fd);
  if (status != RDRAM_OK) return raise_status(status);
  handle *opened = new_handle(number);
  if (opened == NULL) return NULL;
  opened->kept = PyDict_New();
  queue *self = opened->kept == NULL ? NULL : (queue *)PyType_GenericAlloc(type, 0);
  if (self == NULL) {
    Py_DECREF(opened);
    return NULL;
  }
  self->handle = opened;
  self->fd = fd;
  return (PyObject *)self;
}

static PyObject *queue_submit(queue *self, PyObject *arguments) {
  rdram_handle number, client;
  batch *ops;
  long long timeout_ms;
  if (!PyArg_ParseTuple(arguments, "O&O!L", number_of, &client, batch_type, &ops, &timeout_ms)) return NULL;
  PyObject *batches = batches_of(self, &number);
  PyObject *tag = batches == NULL ? NULL : PyLong_FromUnsignedLongLong(tag_of((PyObject *)ops));
  if (tag == NULL) return NULL;
  if (begin_batch(ops) < 0) {
    Py_DECREF(tag);
    return NULL;
  }
  if (PyDict_SetItem(batches, tag, (PyObject *)ops) == 0) {
    rdram_status status = library.rdram_submit(number, client, ops->ops, (size_t)ops->count, timeout_ms, tag_of((PyObject *)ops));
    if (status == RDRAM_OK) {
      Py_DECREF(tag);
      Py_RETURN_NONE;
    }
    PyDict_DelItem(batches, tag);
    raise_status(status);
  }
  ops->in_flight = false;
  Py_DECREF(tag);
  return NULL;
}

static PyObject *queue_cancel(queue *self, PyObject *ops) {
  rdram_handle number;
  if (batches_of(self, &number) == NULL) return NULL;
  library.rdram_cancel(number, tag_of(ops));
  Py_RETURN_NONE;
}

static int finish(PyObject *batches, const rdram_completion *completion, PyObject *finished) {
  PyObject *ops = (PyObject *)(uintptr_t)completion->tag;
  if (end_batch((batch *)ops, completion->message) < 0 || PyList_Append(finished, ops) < 0) return -1;
  PyObject *tag = PyLong_FromUnsignedLongLong(completion->tag);
  if (tag == NULL) return -1;
  int failed = PyDict_DelItem(batches, tag);
  Py_DECREF(tag);
  return failed;
}

// The batches go into the caller's list, since a signal handler could raise before a result was stored.
static PyObject *queue_collect(queue *self, PyObject *finished) {
  rdram_handle number;
  PyObject *batches = batches_of(self, &number);
  if (batches == NULL) return NULL;
  rdram_completion completions[64];
  size_t count;
  rdram_status status = library.rdram_collect(number, completions, sizeof completions / sizeof *completions, &count);
  if (status != RDRAM_OK) return raise_status(status);
  for (size_t i = 0; i < count; i++) {
    if (finish(batches, &completions[i], finished) < 0) return NULL;
  }
  Py_RETURN_NONE;
}

static PyObject *queue_fileno(queue *self, PyObject *nothing) { return PyLong_FromLong(self->fd); }

static PyObject *queue_handle(queue *self, void *closure) { return Py_NewRef((PyObject *)self->handle); }

static void queue_dealloc(queue *self) {
  Py_DECREF(self->handle);
  free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"submit", (PyCFunction)queue_submit, METH_VARARGS},
    {"cancel", (PyCFunction)queue_cancel, METH_O},
    {"collect", (PyCFunction)queue_collect, METH_O},
    {"fileno", (PyCFunction)queue_fileno, METH_NOARGS},
    {NULL},
};

PyType_Spec queue_spec = {
    .name = "remotedram._core.Queue",
    .basicsize = sizeof(queue),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){
        {Py_tp_new, queue_new},
        {Py_tp_dealloc, queue_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, (PyGetSetDef[]){{"handle", (getter)queue_handle}, {NULL}}},
        {0},
    },
};
