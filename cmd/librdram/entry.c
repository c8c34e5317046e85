// The functions of rdram.h and private.h. Each is a C wrapper around a Go function of exports.go, group.go or blocks.go. A
// forked child has none of Go's threads and must not enter Go's runtime, so the check for a fork has to be made in C.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"
#include "fork.h"
#include "private.h"
#include "rdram.h"

// Each thread's error message is on the heap, and not in a thread-local variable. Go makes the loader put all of the
// library's thread-local variables in its small static reserve, which a process that loads several copies of the
// library would use up.
static pthread_key_t message_key;

__attribute__((constructor)) static void make_message_key(void) { pthread_key_create(&message_key, free); }

static char *message(void) {
  char *text = pthread_getspecific(message_key);
  if (text != NULL) return text;
  text = calloc(1, RDRAM_MESSAGE_SIZE);
  if (text == NULL || pthread_setspecific(message_key, text) != 0) abort();
  return text;
}

static rdram_status refuse_forked(void) {
  strcpy(message(), "remotedram does not work in a fork of a process that has loaded it; "
                    "call exec after fork, or load the library only after the fork");
  return RDRAM_FORKED;
}

// Calls a Go function with this thread's message buffer, unless the process is a forked child.
#define ENTER(function, ...) (rd_forked ? refuse_forked() : function(message(), __VA_ARGS__))

const char *rdram_status_text(rdram_status status) {
  static const char *const texts[] = {
      [RDRAM_OK] = "ok",
      [RDRAM_NOT_FOUND] = "key not found",
      [RDRAM_CONFLICT] = "condition failed",
      [RDRAM_OUT_OF_RANGE] = "byte range out of bounds",
      [RDRAM_SHORT_BUFFER] = "short buffer",
      [RDRAM_TOO_LARGE] = "too large",
      [RDRAM_FULL] = "node is full",
      [RDRAM_DENIED] = "access denied",
      [RDRAM_CLOSED] = "closed",
      [RDRAM_DATA_LOST] = "data lost",
      [RDRAM_UNAVAILABLE] = "unavailable",
      [RDRAM_OUTCOME_UNKNOWN] = "outcome unknown",
      [RDRAM_TIMED_OUT] = "timed out",
      [RDRAM_CANCELLED] = "cancelled",
      [RDRAM_INVALID] = "invalid argument",
      [RDRAM_FORKED] = "used after fork",
      [RDRAM_BUSY] = "queue is full",
      [RDRAM_FAILED] = "failed",
  };
  return (size_t)status < sizeof texts / sizeof *texts ? texts[status] : "unknown status";
}

const char *rdram_last_error(void) { return message(); }

rdram_status rdram_release(rdram_handle handle) { return ENTER(goRelease, handle); }

rdram_status rdram_connect(const char *addresses, const char *const *options, int64_t timeout_ms, rdram_handle *client) {
  if (client != NULL) *client = 0;
  return ENTER(goConnect, (char *)addresses, (char **)options, timeout_ms, client);
}

rdram_status rdram_path(rdram_handle client, char *text, size_t size) { return ENTER(goPath, client, text, size); }

rdram_status rdram_alloc(rdram_handle client, size_t size, void **data, rdram_handle *buffer) {
  if (buffer != NULL) *buffer = 0;
  return ENTER(goAlloc, client, size, (uintptr_t *)data, buffer);
}

rdram_status rdram_register(rdram_handle client, void *data, size_t size, rdram_handle *buffer) {
  if (buffer != NULL) *buffer = 0;
  return ENTER(goRegister, client, data, size, buffer);
}

rdram_status rdram_run(rdram_handle client, rdram_op *ops, size_t count, int64_t timeout_ms) {
  for (size_t i = 0; rd_forked && ops != NULL && i < count; i++) ops[i].result = (rdram_result){.status = RDRAM_FORKED};
  return ENTER(goRun, client, ops, count, timeout_ms);
}

static rdram_op keyed(uint32_t verb, const char *key, const void *data, size_t size) {
  // A NULL key gets a size of 1, so that it is refused and not taken for the empty key.
  return (rdram_op){.verb = verb, .key = {key, key == NULL ? 1 : strlen(key)}, .data = (void *)data, .size = size};
}

rdram_status rdram_get(rdram_handle client, const char *key, void *data, size_t size, uint64_t *value_size) {
  rdram_op op = keyed(RDRAM_GET, key, data, size);
  rdram_status status = rdram_run(client, &op, 1, RDRAM_NO_TIMEOUT);
  if (value_size != NULL) *value_size = op.result.value_size;
  return status;
}

rdram_status rdram_put(rdram_handle client, const char *key, const void *data, size_t size) {
  rdram_op op = keyed(RDRAM_PUT, key, data, size);
  return rdram_run(client, &op, 1, RDRAM_NO_TIMEOUT);
}

rdram_status rdram_delete(rdram_handle client, const char *key) {
  rdram_op op = keyed(RDRAM_DELETE, key, NULL, 0);
  return rdram_run(client, &op, 1, RDRAM_NO_TIMEOUT);
}

rdram_status rdram_queue_open(rdram_handle *queue, int *fd) {
  if (queue != NULL) *queue = 0;
  return ENTER(goQueueOpen, queue, fd);
}

rdram_status rdram_submit(rdram_handle queue, rdram_handle client, rdram_op *ops, size_t count, int64_t timeout_ms, uint64_t tag) {
  return ENTER(goSubmit, queue, client, ops, count, timeout_ms, tag);
}

rdram_status rdram_cancel(rdram_handle queue, uint64_t tag) { return ENTER(goCancel, queue, tag); }

rdram_status rdram_collect(rdram_handle queue, rdram_completion *completions, size_t capacity, size_t *count) {
  if (count != NULL) *count = 0;
  return ENTER(goCollect, queue, completions, capacity, count);
}

rdram_status rdram_private_group_join(rdram_handle client, rdram_private_join *join, rdram_private_task *task) {
  return ENTER(goJoin, client, join, task);
}

rdram_status rdram_private_group_call(rdram_handle group, rdram_private_call *call, rdram_private_task *task) {
  return ENTER(goGroupCall, group, call, task);
}

rdram_status rdram_private_task_await(rdram_private_task *task) { return ENTER(goAwaitTask, task); }

rdram_status rdram_private_cache_open(rdram_handle client, rdram_private_cache *settings) { return ENTER(goOpenCache, client, settings); }

rdram_status rdram_private_cache_call(rdram_handle cache, rdram_private_blocks *call) { return ENTER(goCacheCall, cache, call); }
