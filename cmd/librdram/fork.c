// The handlers of a fork, and the descriptors that a child closes.

#include "fork.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "private.h"

bool rd_forked;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t forks;

// delays counts the operations between rd_delay_begin and rd_delay_end, which a fork waits for. pauses counts the forks
// that are being prepared; while there is one, no new such operation begins.
static int delays, pauses;
static pthread_cond_t counts_changed = PTHREAD_COND_INITIALIZER;

// Older versions of glibc run the fork handlers under a lock that the delaying work may need too, so a handler waits only
// briefly. The Python package pauses before it calls fork, where it is safe to wait until the work is done.
enum { HANDLER_WAIT_SECONDS = 1, PAUSE_WAIT_SECONDS = 60 };

// Identifies the file behind a descriptor. Entries are never removed: once a descriptor is closed or reused, its file no
// longer matches the entry, and a child leaves it alone.
typedef struct {
  dev_t device;
  ino_t inode;
} file_id;

// files is indexed by descriptor. An inode of 0 marks a descriptor that is not the library's.
static file_id *files;
static size_t file_count;

void rd_fork_lock(void) { pthread_mutex_lock(&lock); }

void rd_fork_unlock(void) { pthread_mutex_unlock(&lock); }

uint64_t rd_forks(void) {
  rd_fork_lock();
  uint64_t count = forks;
  rd_fork_unlock();
  return count;
}

void rd_delay_begin(void) {
  rd_fork_lock();
  while (pauses > 0) pthread_cond_wait(&counts_changed, &lock);
  delays++;
  rd_fork_unlock();
}

void rd_delay_end(void) {
  rd_fork_lock();
  delays--;
  pthread_cond_broadcast(&counts_changed);
  rd_fork_unlock();
}

// pause_work and resume_work need the lock. pause_work releases it while it waits.

static void pause_work(time_t seconds) {
  pauses++;
  struct timespec deadline = {.tv_sec = time(NULL) + seconds + 1};
  for (int failed = 0; delays > 0 && !failed;) failed = pthread_cond_timedwait(&counts_changed, &lock, &deadline);
}

static void resume_work(void) {
  pauses--;
  pthread_cond_broadcast(&counts_changed);
}

void rdram_private_pause_for_fork(void) {
  rd_fork_lock();
  pause_work(PAUSE_WAIT_SECONDS);
  rd_fork_unlock();
}

void rdram_private_resume_after_fork(void) {
  rd_fork_lock();
  resume_work();
  rd_fork_unlock();
}

void rd_close_in_child(int fd) {
  struct stat file;
  if (fstat(fd, &file) != 0) return;
  if ((size_t)fd >= file_count) {
    size_t count = 2 * (size_t)fd + 1;
    file_id *grown = realloc(files, count * sizeof *files);
    if (grown == NULL) return;
    memset(grown + file_count, 0, (count - file_count) * sizeof *files);
    files = grown;
    file_count = count;
  }
  files[fd] = (file_id){file.st_dev, file.st_ino};
}

static void close_files(void) {
  for (size_t fd = 0; fd < file_count; fd++) {
    struct stat file;
    if (files[fd].inode == 0 || fstat((int)fd, &file) != 0) continue;
    if (file.st_dev == files[fd].device && file.st_ino == files[fd].inode) close((int)fd);
  }
}

// Takes the lock, which the two handlers below release after the fork.
static void before_fork(void) {
  rd_fork_lock();
  if (rd_forked) return;
  pause_work(HANDLER_WAIT_SECONDS);
  rd_views_copy_before_fork();
}

static void after_fork_in_parent(void) {
  forks++;
  if (!rd_forked) resume_work();
  rd_fork_unlock();
}

// Only the first generation of children has work to do. In a child's own children, the views are copies already and
// the descriptors are closed.
static void after_fork_in_child(void) {
  if (!rd_forked) {
    rd_views_map_in_child();
    close_files();
  }
  rd_forked = true;
  rd_fork_unlock();
}

// Go seeds its random numbers from the bytes at AT_RANDOM, which all children of one parent inherit. They would then all choose
// the same replicas and rails. The priority has this run before the Go runtime starts, which overwrites those bytes too.
__attribute__((constructor(101))) static void renew_seed(void) {
  void *seed = (void *)getauxval(AT_RANDOM);
  if (seed != NULL) (void)!getrandom(seed, 16, GRND_NONBLOCK);
}

__attribute__((constructor)) static void watch_for_fork(void) {
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  rd_watch_ucx_sockets();
}
