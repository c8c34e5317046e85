/* What the library does when its process forks. Package fork gives the reasons.
 *
 * The child has none of Go's threads, so all of this is C, and runs in handlers of pthread_atfork.
 */
#ifndef RDRAM_FORK_H
#define RDRAM_FORK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* Whether this process is a fork of the one that loaded the library. */
extern bool rd_forked;

/* No fork happens while the lock is held. It guards all state of the fork*.c files. */
void rd_fork_lock(void);
void rd_fork_unlock(void);

/* Returns how many forks have happened. */
uint64_t rd_forks(void);

/* A fork waits for any work that has called rd_delay_begin and not yet rd_delay_end. The two calls may be made on
 * different threads. */
void rd_delay_begin(void);
void rd_delay_end(void);

/* Has each later child close fd, as long as fd is still the same file. Needs the lock. */
void rd_close_in_child(int fd);

/* Has UCX report each socket that it makes to rd_close_in_child. */
void rd_watch_ucx_sockets(void);

/* A part of a node's memory that a child gets a copy of. All of these need the lock. */
typedef struct rd_view rd_view;
/* Returns NULL if there is no memory. The child then has nothing at the view's address. */
rd_view *rd_view_add(uintptr_t mapping, size_t mapping_size, uintptr_t start, size_t size);
void rd_view_remove(rd_view *view);
void rd_views_copy_before_fork(void);
void rd_views_map_in_child(void);

#pragma GCC visibility pop
#endif
