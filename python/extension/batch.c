// The ops of one call of the library, all that they point to, and their results.

#include "core.h"

PyTypeObject *batch_type;

// A Py_buffer may point into itself, so each has a place of its own that never moves.
struct batch_buffer {
  borrowed memory;
  struct batch_buffer *next;
};

// Takes the reference over. The object lives until the batch is closed.
static int keep(batch *self, PyObject *object) {
  if (object == NULL) return -1;
  int failed = PyList_Append(self->kept, object);
  Py_DECREF(object);
  return failed;
}

static bool reads_meta(uint32_t verb) { return verb == RDRAM_GET || verb == RDRAM_STAT || verb == RDRAM_VIEW || verb == RDRAM_WAIT; }

static bool fills_data(uint32_t verb) { return verb == RDRAM_GET || verb == RDRAM_READ; }

static bool takes_memory_type(uint32_t verb) { return verb == RDRAM_GET || verb == RDRAM_PUT || verb == RDRAM_OPEN_WRITER; }

static int batch_init(batch *self, PyObject *arguments, PyObject *keywords) {
  unsigned verb;
  PyObject *keys;
  if (!PyArg_ParseTuple(arguments, "IO!", &verb, &PyTuple_Type, &keys)) return -1;
  if (self->ops != NULL) {
    PyErr_SetString(PyExc_RuntimeError, "a batch is made once");
    return -1;
  }
  Py_ssize_t count = PyTuple_Size(keys);
  self->ops = PyMem_Calloc((size_t)count, sizeof *self->ops);
  self->metas = PyMem_Malloc(reads_meta(verb) ? (size_t)count * RDRAM_MAX_META_SIZE : 0);
  if (self->ops == NULL || self->metas == NULL) {
    PyErr_NoMemory();
    return -1;
  }
  self->kept = PyList_New(0);
  self->rooms = PyDict_New();
  if (self->kept == NULL || self->rooms == NULL) return -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    rdram_op *op = &self->ops[i];
    op->verb = verb;
    // Python knows where its buffers are, so the library need not start a driver to ask.
    op->memory = takes_memory_type(verb) ? RDRAM_MEMORY_HOST : RDRAM_MEMORY_AUTO;
    if (reads_meta(verb)) {
      op->meta = self->metas + i * RDRAM_MAX_META_SIZE;
      op->meta_size = RDRAM_MAX_META_SIZE;
    }
    if (keep(self, borrow_key(PyTuple_GetItem(keys, i), &op->key)) < 0) return -1;
  }
  self->count = count;
  return 0;
}

static int check_idle(batch *self) {
  if (self->kept != NULL && !self->in_flight) return 0;
  PyErr_SetString(PyExc_RuntimeError, "the batch is closed, or in flight");
  return -1;
}

static rdram_op *op_at(batch *self, Py_ssize_t i) {
  if (check_idle(self) < 0) return NULL;
  if (i >= 0 && i < self->count) return &self->ops[i];
  PyErr_SetString(PyExc_IndexError, "the batch has no such op");
  return NULL;
}

static rdram_op *op_of(batch *self, PyObject *index) {
  Py_ssize_t i = PyLong_AsSsize_t(index);
  return i == -1 && PyErr_Occurred() ? NULL : op_at(self, i);
}

// ---- Arguments ----

// Only a value, with the op that it belongs to, may be on a device.
static borrowed *add_buffer(batch *self, PyObject *buffer, bool writable, rdram_op *value_of) {
  struct batch_buffer *link = PyMem_Calloc(1, sizeof *link);
  if (link == NULL) return (borrowed *)PyErr_NoMemory();
  link->next = self->buffers;
  self->buffers = link;
  borrowed *added = &link->memory;
  if (borrow(buffer, writable, added) < 0) return NULL;
  if (added->memory == RDRAM_MEMORY_HOST) return added;
  if (value_of == NULL) return (borrowed *)raise_message(RDRAM_INVALID, "this argument must be in the host's memory");
  value_of->memory = joint_memory(value_of->memory, added->memory);
  return added;
}

static void set_generation(rdram_generation *generation, const char *bytes, Py_ssize_t size) {
  if (bytes != NULL && size == sizeof generation->bytes) memcpy(generation->bytes, bytes, sizeof generation->bytes);
}

static PyObject *batch_set_options(batch *self, PyObject *arguments) {
  Py_ssize_t i, match_size, none_match_size;
  unsigned flags;
  long long offset, length, ttl_ms, hold_ms;
  const char *match, *none_match;
  if (!PyArg_ParseTuple(arguments, "n(ILLz#z#LL)", &i, &flags, &offset, &length, &match, &match_size, &none_match, &none_match_size,
                        &ttl_ms, &hold_ms)) {
    return NULL;
  }
  rdram_op *op = op_at(self, i);
  if (op == NULL) return NULL;
  op->flags = flags;
  op->offset = offset;
  op->length = length;
  op->ttl_ms = ttl_ms;
  op->hold_ms = hold_ms;
  set_generation(&op->if_match, match, match_size);
  set_generation(&op->if_none_match, none_match, none_match_size);
  Py_RETURN_NONE;
}

static PyObject *batch_set_meta(batch *self, PyObject *arguments) {
  Py_ssize_t i;
  PyObject *buffer;
  if (!PyArg_ParseTuple(arguments, "nO", &i, &buffer)) return NULL;
  rdram_op *op = op_at(self, i);
  borrowed *meta = op == NULL ? NULL : add_buffer(self, buffer, reads_meta(op->verb), NULL);
  if (meta == NULL) return NULL;
  op->meta = meta->data;
  op->meta_size = meta->size;
  Py_RETURN_NONE;
}

static PyObject *batch_set_data(batch *self, PyObject *arguments) {
  Py_ssize_t i;
  PyObject *buffer;
  if (!PyArg_ParseTuple(arguments, "nO", &i, &buffer)) return NULL;
  rdram_op *op = op_at(self, i);
  borrowed *data = op == NULL ? NULL : add_buffer(self, buffer, fills_data(op->verb), takes_memory_type(op->verb) ? op : NULL);
  if (data == NULL) return NULL;
  op->data = data->data;
  op->size = data->size;
  return PyLong_FromSize_t(data->size);
}

static PyObject *batch_set_room(batch *self, PyObject *arguments) {
  PyObject *index;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(arguments, "On", &index, &size)) return NULL;
  rdram_op *op = op_of(self, index);
  PyObject *room = op == NULL ? NULL : PyBytes_FromStringAndSize(NULL, size);
  if (room == NULL) return NULL;
  int failed = PyDict_SetItem(self->rooms, index, room);
  if (!failed) {
    op->data = PyBytes_AsString(room);
    op->size = (size_t)size;
  }
  Py_DECREF(room);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *batch_set_parts(batch *self, PyObject *arguments) {
  PyObject *given;
  if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &given)) return NULL;
  rdram_op *op = op_at(self, 0);
  if (op == NULL) return NULL;
  Py_ssize_t count = PyTuple_Size(given);
  // With no parts there is still a pointer, which is how the library knows a vectored call.
  op->parts = PyMem_Calloc((size_t)count + 1, sizeof *op->parts);
  if (op->parts == NULL) return PyErr_NoMemory();
  for (Py_ssize_t i = 0; i < count; i++) {
    long long offset;
    PyObject *buffer;
    if (!PyArg_ParseTuple(PyTuple_GetItem(given, i), "LO", &offset, &buffer)) return NULL;
    borrowed *part = add_buffer(self, buffer, fills_data(op->verb), op);
    if (part == NULL) return NULL;
    op->parts[op->part_count++] = (rdram_part){.data = part->data, .size = part->size, .offset = offset};
  }
  Py_RETURN_NONE;
}

static PyObject *batch_set_query(batch *self, PyObject *arguments) {
  PyObject *texts[4];
  if (!PyArg_ParseTuple(arguments, "OOOO", &texts[0], &texts[1], &texts[2], &texts[3])) return NULL;
  rdram_op *op = op_at(self, 0);
  if (op == NULL) return NULL;
  rdram_bytes *fields[] = {&self->query.prefix, &self->query.start, &self->query.end, &self->query.delimiter};
  for (int i = 0; i < 4; i++) {
    if (keep(self, borrow_key(texts[i], fields[i])) < 0) return NULL;
  }
  op->query = &self->query;
  Py_RETURN_NONE;
}

static PyObject *batch_set_stream(batch *self, PyObject *stream) {
  rdram_op *op = op_at(self, 0);
  if (op == NULL || !number_of(stream, &op->handle)) return NULL;
  op->key = (rdram_bytes){0};
  Py_RETURN_NONE;
}

// ---- Running ----

int begin_batch(batch *self) {
  if (check_idle(self) < 0) return -1;
  self->in_flight = true;
  self->epoch = library.epoch;
  return 0;
}

int end_batch(batch *self, const char *message) {
  self->in_flight = false;
  Py_XDECREF(self->message);
  self->message = text_of(message);
  return self->message == NULL ? -1 : 0;
}

static PyObject *batch_run(batch *self, PyObject *arguments) {
  rdram_handle client;
  long long timeout_ms;
  if (!PyArg_ParseTuple(arguments, "O&L", number_of, &client, &timeout_ms) || begin_batch(self) < 0) return NULL;
  WITHOUT_GIL(library.rdram_run(client, self->ops, (size_t)self->count, timeout_ms));
  return end_batch(self, library.rdram_last_error()) < 0 ? NULL : Py_NewRef(Py_None);
}

// ---- Results ----

static PyObject *batch_status(batch *self, PyObject *index) {
  rdram_op *op = op_of(self, index);
  return op == NULL ? NULL : PyLong_FromLong(op->result.status);
}

static PyObject *batch_reason(batch *self, PyObject *index) {
  rdram_op *op = op_of(self, index);
  if (op == NULL) return NULL;
  // The library describes only the first failure.
  bool is_first = self->message != NULL;
  for (rdram_op *earlier = self->ops; earlier < op; earlier++) is_first &= earlier->result.status == RDRAM_OK;
  return is_first ? Py_NewRef(self->message) : text_of(library.rdram_status_text(op->result.status));
}

static PyObject *batch_count(batch *self, PyObject *index) {
  rdram_op *op = op_of(self, index);
  return op == NULL ? NULL : PyLong_FromUnsignedLongLong(op->result.count);
}

static PyObject *batch_info(batch *self, PyObject *index) {
  rdram_op *op = op_of(self, index);
  return op == NULL ? NULL : info_of(op);
}

static PyObject *batch_generation(batch *self, PyObject *index) {
  rdram_op *op = op_of(self, index);
  return op == NULL ? NULL : generation_of(&op->result.generation);
}

// Nobody may see the part of a room that no read has set.
static PyObject *batch_value(batch *self, PyObject *index) {
  rdram_op *op = op_of(self, index);
  if (op == NULL) return NULL;
  if (op->result.count == op->size) return PyObject_GetItem(self->rooms, index);
  return PyBytes_FromStringAndSize(op->data, (Py_ssize_t)op->result.count);
}

static rdram_op *op_with_handle(batch *self) {
  rdram_op *op = op_at(self, 0);
  if (op == NULL) return NULL;
  if (self->epoch != library.epoch) return (rdram_op *)raise_message(RDRAM_FORKED, "");
  return op->result.handle == 0 ? (rdram_op *)raise_message(RDRAM_INVALID, "the op has no handle") : op;
}

static PyObject *batch_page(batch *self, PyObject *nothing) {
  rdram_op *op = op_with_handle(self);
  return op == NULL ? NULL : page_of(op->result.data);
}

static PyObject *batch_take_handle(batch *self, PyObject *nothing) {
  rdram_op *op = op_with_handle(self);
  if (op == NULL) return NULL;
  handle *taken = new_handle(op->result.handle);
  op->result.handle = 0;
  if (taken == NULL) return NULL;
  taken->data = op->result.data;
  taken->size = op->result.count;
  taken->read_only = true;
  return (PyObject *)taken;
}

// A batch that is in flight is left to its queue, whose reference is then the last.
static PyObject *batch_close(batch *self, PyObject *nothing) {
  if (self->in_flight) Py_RETURN_NONE;
  Py_CLEAR(self->kept);
  Py_CLEAR(self->rooms);
  while (self->buffers != NULL) {
    struct batch_buffer *link = self->buffers;
    self->buffers = link->next;
    give_back(&link->memory);
    PyMem_Free(link);
  }
  while (self->count > 0) {
    rdram_op *op = &self->ops[--self->count];
    PyMem_Free(op->parts);
    release_number(op->result.handle, self->epoch);
  }
  Py_RETURN_NONE;
}

static void batch_dealloc(batch *self) {
  self->in_flight = false;  // its queue has ended
  Py_DECREF(batch_close(self, NULL));
  Py_XDECREF(self->message);
  PyMem_Free(self->ops);
  PyMem_Free(self->metas);
  free_object((PyObject *)self);
}

static PyObject *batch_in_flight(batch *self, void *closure) { return PyBool_FromLong(self->in_flight); }

#define METHOD(name, flags) {#name, (PyCFunction)batch_##name, flags}

static PyMethodDef methods[] = {
    METHOD(set_options, METH_VARARGS), METHOD(set_meta, METH_VARARGS),  METHOD(set_data, METH_VARARGS), METHOD(set_room, METH_VARARGS),
    METHOD(set_parts, METH_VARARGS), METHOD(set_query, METH_VARARGS), METHOD(set_stream, METH_O),     METHOD(run, METH_VARARGS),
    METHOD(status, METH_O),          METHOD(reason, METH_O),          METHOD(count, METH_O),          METHOD(info, METH_O),
    METHOD(generation, METH_O),      METHOD(value, METH_O),           METHOD(page, METH_NOARGS),      METHOD(take_handle, METH_NOARGS),
    METHOD(close, METH_NOARGS),      {NULL},
};

PyType_Spec batch_spec = {
    .name = "remotedram._core.Ops",
    .basicsize = sizeof(batch),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, batch_init},
        {Py_tp_dealloc, batch_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, (PyGetSetDef[]){{"in_flight", (getter)batch_in_flight}, {NULL}}},
        {0},
    },
};
