/* Collectives, block caches and forks, for the Python package alone. This file is not installed, and may change in any release. */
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

#define RDRAM_PRIVATE_MAX_HASH_SIZE 1024

/* The settings of a cache, as in Go's package kvcache. */
typedef struct {
  rdram_bytes prefix, model, dtype, layout;
  int64_t block_size, rank, near, timeout_ms;
  rdram_handle cache; /* Set by the call. */
} rdram_private_cache;

enum { RDRAM_PRIVATE_MATCH, RDRAM_PRIVATE_LOAD, RDRAM_PRIVATE_STORE, RDRAM_PRIVATE_CONTAINS };

/* A block has the next part_count of its call's parts, which lie in that type of memory. */
typedef struct {
  size_t part_count;
  uint64_t memory;
} rdram_private_block;

typedef struct {
  int64_t operation;
  /* The blocks belong to the last of the hashes. A match has none. */
  rdram_bytes *hashes, *parts;
  rdram_private_block *blocks;
  size_t hash_count, part_count, block_count;
  int64_t count; /* Set by the call, whatever its status, to the number of leading blocks. */
  char *present; /* RDRAM_PRIVATE_CONTAINS sets a byte for each hash that is there, in place of count. */
} rdram_private_blocks;

rdram_status rdram_private_cache_open(rdram_handle client, rdram_private_cache *settings);
rdram_status rdram_private_cache_call(rdram_handle cache, rdram_private_blocks *call);

/* The pause waits until the library has finished any work that a fork must not interrupt, such as loading UCX's
 * modules. No such work begins until the parent resumes. */
void rdram_private_pause_for_fork(void);
void rdram_private_resume_after_fork(void);

#endif
