// Blocking gets and puts of one key with no options.
//
// A Shortcut stands in a class in place of one of Client's methods. It runs such a call itself, with the op on the
// stack and no Python code, and passes any other to the method. A frame of Python would cost a tenth of a small get.

#include "core.h"

#include <structmember.h>

typedef struct {
  handle *client;
  rdram_op op;
  PyObject *key;
} call;

static rdram_status run(call *c, void *data, size_t size) {
  c->op.data = data;
  c->op.size = size;
  rdram_status status;
  WITHOUT_GIL(status = library.rdram_run(c->client->number, &c->op, 1, c->client->timeout_ms));
  return status;
}

static int run_on_buffer(call *c, PyObject *buffer) {
  borrowed memory;
  if (borrow(buffer, c->op.verb == RDRAM_GET, &memory) < 0) return -1;
  c->op.memory = memory.memory;
  rdram_status status = run(c, memory.data, memory.size);
  if (status != RDRAM_OK) raise_for_op(&c->op, c->key);
  give_back(&memory);
  return status == RDRAM_OK ? 0 : -1;
}

static PyObject *put(call *c, PyObject *value) { return run_on_buffer(c, value) < 0 ? NULL : generation_of(&c->op.result.generation); }

static PyObject *count_and_info(const rdram_op *op) {
  PyObject *count = PyLong_FromUnsignedLongLong(op->result.count);
  PyObject *info = count == NULL ? NULL : info_of(op);
  PyObject *pair = info == NULL ? NULL : PyTuple_Pack(2, count, info);
  Py_XDECREF(count);
  Py_XDECREF(info);
  return pair;
}

static PyObject *get_into(call *c, PyObject *buffer) {
  char meta[RDRAM_MAX_META_SIZE];
  c->op.meta = meta;
  c->op.meta_size = sizeof meta;
  return run_on_buffer(c, buffer) < 0 ? NULL : count_and_info(&c->op);
}

// Reads into new bytes of the size that the value is thought to have. It returns None if the value is longer.
static PyObject *get_sized(call *c, size_t size) {
  PyObject *room = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
  if (room == NULL) return NULL;
  rdram_status status = run(c, PyBytes_AsString(room), size);
  if (status == RDRAM_OK && c->op.result.count == size) return room;
  PyObject *result;
  if (status == RDRAM_OK) {
    result = PyBytes_FromStringAndSize(PyBytes_AsString(room), (Py_ssize_t)c->op.result.count);
  } else {
    result = status == RDRAM_SHORT_BUFFER ? Py_NewRef(Py_None) : raise_for_op(&c->op, c->key);
  }
  Py_DECREF(room);
  return result;
}

// A wrong guess costs an allocation of up to the greater size, and perhaps a second copy.
enum { FIRST_GUESS = 4096, LONGEST_GUESS = 1 << 20 };

// A try that fails tells the size. Samples often have the same, so once two in a row have, that is tried first.
static PyObject *get(call *c, PyObject *no_buffer) {
  handle *client = c->client;
  PyObject *value = get_sized(c, client->size_repeats ? client->last_size : FIRST_GUESS);
  if (value == Py_None) {
    Py_DECREF(value);
    value = get_sized(c, c->op.result.value_size);
  }
  size_t size = c->op.result.value_size;
  client->size_repeats = size == client->last_size && size > 0 && size <= LONGEST_GUESS;
  client->last_size = size;
  return value;
}

typedef struct {
  const char *name;
  uint32_t verb;
  // With self.
  Py_ssize_t argument_count;
  // Returns None to leave the call to the method.
  PyObject *(*run)(call *, PyObject *buffer);
} kind;

static const kind kinds[] = {{"get", RDRAM_GET, 2, get}, {"get_into", RDRAM_GET, 3, get_into}, {"put", RDRAM_PUT, 3, put}};

typedef struct {
  PyObject_HEAD
  const kind *kind;
  PyObject *method, *handle_name, *method_type;
  // functools.update_wrapper puts the method's name, signature and text here.
  PyObject *dict, *weak_references;
} shortcut;

static PyObject *run_plain(const kind *k, handle *client, PyObject *arguments) {
  call c = {client, {.verb = k->verb, .memory = RDRAM_MEMORY_HOST}, PyTuple_GetItem(arguments, 1)};
  PyObject *key_owner = borrow_key(c.key, &c.op.key);
  if (key_owner == NULL) return NULL;
  PyObject *result = k->run(&c, k->argument_count == 3 ? PyTuple_GetItem(arguments, 2) : NULL);
  Py_DECREF(key_owner);
  return result;
}

static PyObject *shortcut_call(shortcut *self, PyObject *arguments, PyObject *keywords) {
  if (keywords == NULL && Py_SIZE(arguments) == self->kind->argument_count) {
    PyObject *client = PyObject_GetAttr(PyTuple_GetItem(arguments, 0), self->handle_name);
    if (client == NULL) return NULL;
    bool is_connected = Py_TYPE(client) == handle_type && ((handle *)client)->epoch == library.epoch;
    PyObject *result = is_connected ? run_plain(self->kind, (handle *)client, arguments) : Py_NewRef(Py_None);
    Py_DECREF(client);
    if (result != Py_None) return result;
    Py_DECREF(result);
  }
  return PyObject_Call(self->method, arguments, keywords);
}

static PyObject *shortcut_bind(shortcut *self, PyObject *instance, PyObject *type) {
  return instance == NULL ? Py_NewRef((PyObject *)self) : PyObject_CallFunctionObjArgs(self->method_type, self, instance, NULL);
}

// A shortcut lives as long as its class, and so as long as the interpreter. It is never freed.
static PyObject *shortcut_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  const char *name;
  PyObject *method, *method_type;
  if (!PyArg_ParseTuple(arguments, "sOO", &name, &method, &method_type)) return NULL;
  for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
    if (strcmp(name, kinds[i].name) != 0) continue;
    shortcut *self = (shortcut *)PyType_GenericAlloc(type, 0);
    if (self == NULL) return NULL;
    self->kind = &kinds[i];
    self->method = Py_NewRef(method);
    self->method_type = Py_NewRef(method_type);
    self->handle_name = PyUnicode_InternFromString("_handle");
    return self->handle_name == NULL ? NULL : Py_NewRef((PyObject *)self);
  }
  return PyErr_Format(PyExc_ValueError, "there is no shortcut for %s", name);
}

// It pickles by name, as a function does.
static PyObject *shortcut_reduce(PyObject *self, PyObject *nothing) { return PyObject_GetAttrString(self, "__qualname__"); }

static PyMemberDef members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(shortcut, dict), READONLY},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(shortcut, weak_references), READONLY},
    {NULL},
};

PyType_Spec shortcut_spec = {
    .name = "remotedram._core.Shortcut",
    .basicsize = sizeof(shortcut),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = (PyType_Slot[]){
        {Py_tp_new, shortcut_new},
        {Py_tp_call, shortcut_call},
        {Py_tp_descr_get, shortcut_bind},
        {Py_tp_members, members},
        {Py_tp_methods, (PyMethodDef[]){{"__reduce__", shortcut_reduce, METH_NOARGS}, {NULL}}},
        {Py_tp_getset, (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict}, {NULL}}},
        {0},
    },
};
