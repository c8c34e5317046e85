// The block caches of private.h. A match takes about 100 ns for each hash, so the arguments are gathered here and not in Python.

#include "core.h"

static PyObject *open_cache(PyObject *module, PyObject *arguments) {
  PyObject *client;
  rdram_handle number;
  const char *texts[4];
  Py_ssize_t sizes[4];
  long long block_size, rank, timeout_ms;
  int near;
  if (!PyArg_ParseTuple(arguments, "O(y#y#y#y#LLpL)", &client, &texts[0], &sizes[0], &texts[1], &sizes[1], &texts[2], &sizes[2], &texts[3],
                        &sizes[3], &block_size, &rank, &near, &timeout_ms) ||
      !number_of(client, &number)) {
    return NULL;
  }
  rdram_private_cache settings = {.block_size = block_size, .rank = rank, .near = near, .timeout_ms = timeout_ms};
  rdram_bytes *fields[] = {&settings.prefix, &settings.model, &settings.dtype, &settings.layout};
  for (int i = 0; i < 4; i++) *fields[i] = (rdram_bytes){texts[i], (size_t)sizes[i]};
  rdram_status status;
  WITHOUT_GIL(status = library.rdram_private_cache_open(number, &settings));
  if (status != RDRAM_OK) return raise_status(status);
  handle *cache = new_handle(settings.cache);
  if (cache != NULL) cache->kept = Py_NewRef(client);
  return (PyObject *)cache;
}

// One call, and the memory that it has borrowed: an element for each of its parts.
typedef struct {
  rdram_private_blocks call;
  borrowed *buffers;
} cache_call;

// The tuple keeps the hashes alive, and neither bytes nor a str can change.
static int gather_hashes(cache_call *self, PyObject *hashes) {
  Py_ssize_t count = PyTuple_Size(hashes);
  self->call.hashes = PyMem_Malloc((size_t)count * sizeof *self->call.hashes);
  if (self->call.hashes == NULL) return PyErr_NoMemory(), -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *hash = PyTuple_GetItem(hashes, i);
    char *data = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_CheckExact(hash) || PyBytes_Check(hash)) {
      PyBytes_AsStringAndSize(hash, &data, &size);
    } else if (PyUnicode_Check(hash)) {
      data = (char *)PyUnicode_AsUTF8AndSize(hash, &size);
    } else {
      PyErr_Format(PyExc_TypeError, "a hash must be bytes or str, not %R", (PyObject *)Py_TYPE(hash));
    }
    if (data == NULL) return -1;
    if (size == 0 || size > RDRAM_PRIVATE_MAX_HASH_SIZE) return raise_message(RDRAM_INVALID, "a hash has 1 to 1,024 bytes"), -1;
    self->call.hashes[i] = (rdram_bytes){data, (size_t)size};
  }
  self->call.hash_count = (size_t)count;
  return 0;
}

// blocks has a tuple of buffers for each block.
static int gather_blocks(cache_call *self, PyObject *blocks) {
  rdram_private_blocks *call = &self->call;
  Py_ssize_t count = PyTuple_Size(blocks), parts = 0;
  if ((size_t)count > call->hash_count) return raise_message(RDRAM_INVALID, "there are more blocks than hashes"), -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    Py_ssize_t more = PyTuple_Size(PyTuple_GetItem(blocks, i));
    if (more < 0) return -1;
    parts += more;
  }
  call->blocks = PyMem_Calloc((size_t)count, sizeof *call->blocks);
  call->parts = PyMem_Calloc((size_t)parts, sizeof *call->parts);
  self->buffers = PyMem_Calloc((size_t)parts, sizeof *self->buffers);
  if (call->blocks == NULL || call->parts == NULL || self->buffers == NULL) return PyErr_NoMemory(), -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *buffers = PyTuple_GetItem(blocks, i);
    rdram_private_block *block = &call->blocks[call->block_count++];
    block->memory = RDRAM_MEMORY_HOST;
    block->part_count = (size_t)PyTuple_Size(buffers);
    size_t size = 0;
    for (size_t j = 0; j < block->part_count; j++) {
      borrowed *part = &self->buffers[call->part_count];
      if (borrow(PyTuple_GetItem(buffers, (Py_ssize_t)j), call->operation == RDRAM_PRIVATE_LOAD, part) < 0) return -1;
      call->parts[call->part_count++] = (rdram_bytes){part->data, part->size};
      block->memory = joint_memory(block->memory, part->memory);
      size += part->size;
    }
    if (size == 0) return raise_message(RDRAM_INVALID, "a block has no bytes"), -1;
  }
  return 0;
}

static void end_call(cache_call *self) {
  for (size_t i = 0; i < self->call.part_count; i++) give_back(&self->buffers[i]);
  PyMem_Free(self->buffers);
  PyMem_Free(self->call.present);
  PyMem_Free(self->call.parts);
  PyMem_Free(self->call.blocks);
  PyMem_Free(self->call.hashes);
}

static PyObject *run_call(PyObject *cache, rdram_private_blocks *call) {
  rdram_handle number = 0;
  if (cache != Py_None && !number_of(cache, &number)) return NULL;
  Py_ssize_t flags = call->operation == RDRAM_PRIVATE_CONTAINS ? (Py_ssize_t)call->hash_count : 0;
  call->present = PyMem_Calloc((size_t)flags, 1);
  if (call->present == NULL) return PyErr_NoMemory();
  rdram_status status = RDRAM_OK;
  if (cache != Py_None) WITHOUT_GIL(status = library.rdram_private_cache_call(number, call));
  const char *message = status == RDRAM_OK ? "" : library.rdram_last_error();
  return Py_BuildValue("Ly#iN", (long long)call->count, call->present, flags, status, text_of(message));
}

static PyObject *call_cache(PyObject *module, PyObject *arguments) {
  PyObject *cache, *hashes, *blocks;
  long long operation;
  if (!PyArg_ParseTuple(arguments, "OLO!O!", &cache, &operation, &PyTuple_Type, &hashes, &PyTuple_Type, &blocks)) return NULL;
  cache_call self = {.call.operation = operation};
  bool gathered = gather_hashes(&self, hashes) == 0 && gather_blocks(&self, blocks) == 0;
  PyObject *result = gathered ? run_call(cache, &self.call) : NULL;
  end_call(&self);
  return result;
}

PyMethodDef block_functions[] = {{"open_cache", open_cache, METH_VARARGS}, {"call_cache", call_cache, METH_VARARGS}, {NULL}};
