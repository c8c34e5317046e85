/* Collectives and forks, for the Python package alone. This file is not installed, and may change in any release. */
#ifndef RDRAM_PRIVATE_H
#define RDRAM_PRIVATE_H

#include "rdram.h"

/* A join or call runs as a task, so that Python can handle signals meanwhile. While it is running, repeat
 * rdram_private_task_await. Releasing the task's handle cancels the task, and waits for it. */
typedef struct {
  rdram_handle handle;
  int32_t running, mismatch, count, ranks[1024];
} rdram_private_task;

typedef struct {
  rdram_bytes name;
  int64_t size, rank, scratch, liveness_ms, timeout_ms;
  rdram_handle group; /* Set by the call. */
} rdram_private_join;

enum { RDRAM_PRIVATE_BARRIER, RDRAM_PRIVATE_BROADCAST, RDRAM_PRIVATE_ALL_GATHER, RDRAM_PRIVATE_REDUCE_SCATTER, RDRAM_PRIVATE_ALL_REDUCE };

typedef struct {
  /* element is an index into: uint8 to uint64, int8 to int64, float16, bfloat16, float32 and float64. */
  int64_t operation, element, reduction, root, timeout_ms;
  rdram_bytes dst, src;
} rdram_private_call;

rdram_status rdram_private_group_join(rdram_handle client, rdram_private_join *join, rdram_private_task *task);
rdram_status rdram_private_group_call(rdram_handle group, rdram_private_call *call, rdram_private_task *task);
rdram_status rdram_private_task_await(rdram_private_task *task);

/* The pause waits until the library has finished any work that a fork must not interrupt, such as loading UCX's
 * modules. No such work begins until the parent resumes. */
void rdram_private_pause_for_fork(void);
void rdram_private_resume_after_fork(void);

#endif
