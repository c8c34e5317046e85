// The calls of private.h. They handle signals while they wait.

#include "core.h"

static PyObject *failure_of(rdram_status status, const rdram_private_task *task) {
  PyObject *message = text_of(library.rdram_last_error());
  PyObject *ranks = message == NULL ? NULL : PyTuple_New(task->count);
  for (int i = 0; ranks != NULL && i < task->count; i++) {
    PyObject *rank = PyLong_FromLong(task->ranks[i]);
    if (rank == NULL || PyTuple_SetItem(ranks, i, rank) < 0) Py_CLEAR(ranks);
  }
  PyObject *failure = ranks == NULL ? NULL : Py_BuildValue("iOOO", status, message, task->mismatch ? Py_True : Py_False, ranks);
  Py_XDECREF(message);
  Py_XDECREF(ranks);
  return failure;
}

// Waits for a task that has been started, and returns None or its failure. Afterwards it touches no memory.
static PyObject *await_task(rdram_status status, rdram_private_task *task) {
  uint64_t epoch = library.epoch;
  PyObject *result = NULL;
  while (status == RDRAM_OK && task->running && PyErr_CheckSignals() == 0) {
    WITHOUT_GIL(status = library.rdram_private_task_await(task));
  }
  if (!PyErr_Occurred()) result = status == RDRAM_OK ? Py_NewRef(Py_None) : failure_of(status, task);
  release_number(task->handle, epoch);
  return result;
}

static PyObject *join_group(PyObject *module, PyObject *arguments) {
  PyObject *client, *name;
  rdram_handle number;
  long long size, rank, scratch, liveness_ms, timeout_ms;
  if (!PyArg_ParseTuple(arguments, "OOLLLLL", &client, &name, &size, &rank, &scratch, &liveness_ms, &timeout_ms)) return NULL;
  rdram_private_join join = {.size = size, .rank = rank, .scratch = scratch, .liveness_ms = liveness_ms, .timeout_ms = timeout_ms};
  PyObject *name_owner = number_of(client, &number) ? borrow_key(name, &join.name) : NULL;
  if (name_owner == NULL) return NULL;
  rdram_private_task task = {0};
  rdram_status status;
  WITHOUT_GIL(status = library.rdram_private_group_join(number, &join, &task));
  PyObject *failure = await_task(status, &task);
  Py_DECREF(name_owner);
  if (failure != Py_None) {
    release_number(join.group, ((handle *)client)->epoch);  // the join may have succeeded as it was interrupted
    return failure;
  }
  Py_DECREF(failure);
  handle *group = new_handle(join.group);
  if (group != NULL) group->kept = Py_NewRef(client);  // which it needs in order to leave
  return (PyObject *)group;
}

static PyObject *call_group(PyObject *module, PyObject *arguments) {
  rdram_handle group;
  long long operation, element, reduction, root, timeout_ms;
  unsigned long long dst, dst_size, src, src_size;
  if (!PyArg_ParseTuple(arguments, "O&LLLLL(KK)(KK)", number_of, &group, &operation, &element, &reduction, &root, &timeout_ms, &dst,
                        &dst_size, &src, &src_size)) {
    return NULL;
  }
  rdram_private_call call = {
      operation, element, reduction, root, timeout_ms, {(void *)(uintptr_t)dst, dst_size}, {(void *)(uintptr_t)src, src_size},
  };
  rdram_private_task task = {0};
  rdram_status status;
  WITHOUT_GIL(status = library.rdram_private_group_call(group, &call, &task));
  return await_task(status, &task);
}

PyMethodDef group_functions[] = {{"join_group", join_group, METH_VARARGS}, {"call_group", call_group, METH_VARARGS}, {NULL}};
