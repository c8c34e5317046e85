/* remotedram._core, the extension through which Python calls librdram. remotedram/_core.pyi describes its interface.
 *
 * It uses only the stable ABI of Python 3.11, so one wheel serves every later version. It does not
 * link the library, but is told which one to load, because a forked child needs a copy of its own.
 *
 * Unless a comment says otherwise, a function that fails sets an exception, and returns NULL or -1.
 */
#ifndef CORE_H
#define CORE_H

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>

#include "private.h"
#include "rdram.h"

/* ---- library.c ---- */

#define LIBRARY_FUNCTIONS(X) \
  X(status_text) X(last_error) X(release) X(connect) X(path) X(alloc) X(register) X(run) \
  X(queue_open) X(submit) X(cancel) X(collect) X(private_group_join) X(private_group_call) X(private_task_await) \
  X(private_cache_open) X(private_cache_call) X(private_pause_for_fork) X(private_resume_after_fork)

#define DECLARE_FUNCTION(name) __typeof__(rdram_##name) *rdram_##name;
typedef struct {
  LIBRARY_FUNCTIONS(DECLARE_FUNCTION)
  bool loaded;
  /* Rises in a forked child. A handle of an earlier epoch belongs to the library of an ancestor. */
  uint64_t epoch;
} library_state;

extern library_state library;
extern PyMethodDef library_functions[];

int watch_for_fork(void);

/* Runs a call of the library without the GIL. */
#define WITHOUT_GIL(statement) \
  do { \
    Py_BEGIN_ALLOW_THREADS statement; \
    Py_END_ALLOW_THREADS \
  } while (0)

/* ---- results.c ---- */

int import_result_types(void);
PyObject *text_of(const char *message);
/* Raises the error of a status, with this thread's last message. */
PyObject *raise_status(rdram_status status);
PyObject *raise_message(rdram_status status, const char *message);
/* The same for an op, whose verb and key the error names. */
PyObject *raise_for_op(const rdram_op *op, PyObject *key);
/* Returns the Info of a read, or None if it found no value. */
PyObject *info_of(const rdram_op *op);
PyObject *generation_of(const rdram_generation *generation);
/* Returns a list of (key, Info or None), and the start of the next page. */
PyObject *page_of(const rdram_page *page);

/* ---- borrow.c ---- */

/* Memory that can be neither freed nor resized until give_back. All zeros is nothing. */
typedef struct {
  void *data;
  size_t size;
  uint64_t memory;
  /* One of these two keeps it. */
  Py_buffer view;
  PyObject *owner;
} borrowed;

extern PyMethodDef borrow_functions[];

int borrow(PyObject *buffer, bool writable, borrowed *out);
void give_back(borrowed *memory);
/* Returns the type of memory to state for a value whose parts have these two. */
uint64_t joint_memory(uint64_t a, uint64_t b);
/* Returns a new reference to an object that keeps *out valid. */
PyObject *borrow_key(PyObject *key, rdram_bytes *out);

/* ---- handle.c ---- */

typedef struct {
  PyObject_HEAD
  rdram_handle number;
  uint64_t epoch;
  bool released;
  /* A client's timeout, and the size of the last value that its shortcut for get has read. */
  int64_t timeout_ms;
  size_t last_size;
  bool size_repeats;
  /* The library's memory that this exports through the buffer protocol, if any. */
  void *data;
  size_t size;
  bool read_only;
  /* What the library may use until the release. */
  borrowed registered;
  PyObject *kept;
} handle;

extern PyTypeObject *handle_type;
extern PyType_Spec handle_spec;

/* Takes the number over, also if it fails. */
handle *new_handle(rdram_handle number);
/* Refuses what is no handle, or is an ancestor's. It suits "O&" in PyArg_ParseTuple, so it returns 1, or 0 for an error. */
int number_of(PyObject *object, rdram_handle *number);
/* Returns false, and does nothing, once Python is shutting down: other threads may still be using the handle then. */
bool release_number(rdram_handle number, uint64_t epoch);

/* ---- batch.c ---- */

typedef struct {
  PyObject_HEAD
  rdram_op *ops;
  Py_ssize_t count;
  uint64_t epoch;
  /* Set while the library may touch the ops, and all that they point to. */
  bool in_flight;
  PyObject *message;
  /* What the ops point to. */
  PyObject *kept, *rooms;
  struct batch_buffer *buffers;
  char *metas;
  rdram_query query;
} batch;

extern PyTypeObject *batch_type;
extern PyType_Spec batch_spec;

/* Marks a batch as in flight, unless it is already, or is closed. */
int begin_batch(batch *self);
int end_batch(batch *self, const char *message);

/* ---- shortcut.c, queue.c, group.c, blocks.c and dlpack.c ---- */

extern PyMethodDef group_functions[], block_functions[], dlpack_functions[];
extern PyType_Spec shortcut_spec, queue_spec;

/* Frees an object of a type that was made from a spec. */
static inline void free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  freefunc free_memory = (freefunc)PyType_GetSlot(type, Py_tp_free);
  free_memory(self);
  Py_DECREF(type);
}

#endif
