// Gives a forked child its own copy of each view.
//
// A node's memory is not mapped in a child. For each mapping that has views, the parent keeps a shadow:
// sparse, private memory of the same size. Before a fork it copies each new view to the same offset
// there, and the child moves the shadow to the mapping's address. So pointers into views stay
// valid, a view is copied once however many children there are, and they all share that copy.

#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "fork.h"

typedef struct mapping {
  LIST_ENTRY(mapping) link;
  LIST_HEAD(, rd_view) views;
  char *start;
  size_t size;
  char *shadow;  // NULL while none of the views has a copy
  size_t copies;
} mapping;

struct rd_view {
  LIST_ENTRY(rd_view) link;
  mapping *mapping;
  size_t offset, size;
  bool copied;
};

static LIST_HEAD(, mapping) mappings;

static mapping *find_or_add_mapping(char *start, size_t size) {
  mapping *m;
  LIST_FOREACH(m, &mappings, link) {
    if (m->start == start) return m;
  }
  m = calloc(1, sizeof *m);
  if (m == NULL) return NULL;
  m->start = start;
  m->size = size;
  LIST_INSERT_HEAD(&mappings, m, link);
  return m;
}

rd_view *rd_view_add(uintptr_t mapping_start, size_t mapping_size, uintptr_t start, size_t size) {
  rd_view *view = malloc(sizeof *view);
  mapping *m = view == NULL ? NULL : find_or_add_mapping((char *)mapping_start, mapping_size);
  if (m == NULL) {
    free(view);
    return NULL;
  }
  *view = (rd_view){.mapping = m, .offset = start - mapping_start, .size = size};
  LIST_INSERT_HEAD(&m->views, view, link);
  return view;
}

// Frees the whole pages of a view's copy. Other views of the same value lose theirs, and are copied again.
static void free_copy(const rd_view *view) {
  size_t page = (size_t)getpagesize();
  size_t start = (view->offset + page - 1) / page * page;
  size_t end = (view->offset + view->size) / page * page;
  if (start >= end) return;
  mapping *m = view->mapping;
  madvise(m->shadow + start, end - start, MADV_DONTNEED);
  rd_view *other;
  LIST_FOREACH(other, &m->views, link) {
    if (other->copied && other->offset < end && start < other->offset + other->size) {
      other->copied = false;
      m->copies--;
    }
  }
}

void rd_view_remove(rd_view *view) {
  if (view == NULL) return;
  mapping *m = view->mapping;
  LIST_REMOVE(view, link);
  if (view->copied) {
    m->copies--;
    free_copy(view);
  }
  free(view);
  if (m->copies == 0 && m->shadow != NULL) {
    munmap(m->shadow, m->size);
    m->shadow = NULL;
  }
  if (LIST_EMPTY(&m->views)) {
    LIST_REMOVE(m, link);
    free(m);
  }
}

static bool make_shadow(mapping *m) {
  void *shadow = mmap(NULL, m->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (shadow == MAP_FAILED) return false;
  madvise(shadow, m->size, MADV_NOHUGEPAGE);  // or each small view could cost 2 MiB
  m->shadow = shadow;
  return true;
}

void rd_views_copy_before_fork(void) {
  mapping *m;
  LIST_FOREACH(m, &mappings, link) {
    if (m->shadow == NULL && !make_shadow(m)) continue;
    rd_view *view;
    LIST_FOREACH(view, &m->views, link) {
      if (view->copied) continue;
      memcpy(m->shadow + view->offset, m->start + view->offset, view->size);
      view->copied = true;
      m->copies++;
    }
  }
}

void rd_views_map_in_child(void) {
  mapping *m;
  LIST_FOREACH(m, &mappings, link) {
    if (m->shadow != NULL && mremap(m->shadow, m->size, m->size, MREMAP_MAYMOVE | MREMAP_FIXED, m->start) != MAP_FAILED) {
      mprotect(m->start, m->size, PROT_READ);
    } else {
      // A read of a view must fault, and not find whatever is mapped there later.
      static const char message[] = "remotedram: no address space was left to copy views for this fork; reading one will end it\n";
      (void)!write(STDERR_FILENO, message, sizeof message - 1);
      mmap(m->start, m->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    }
  }
}
