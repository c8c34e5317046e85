// Learns of the sockets that UCX makes, so that neither a forked child nor a program that it starts keeps them.
//
// UCX has no call that lists its sockets, but it makes them all in libucs. So this file patches the import table of
// libucs, to redirect its calls of socket and accept to the wrappers below. No other library's calls change.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fork.h"

// This symbol serves only to find libucs, so any of its functions would do. It is NULL in a build without UCX.
extern void ucs_log_init(void) __attribute__((weak));

// If UCX is linked statically, this library's own import of socket is patched too, so keep the original here.
static int (*volatile libc_socket)(int, int, int) = socket;

// Records a new socket, or a failure as -1, and releases the fork lock. The caller took the lock before it made the
// socket, so that no fork can come between the two. errno is preserved.
static int report(int fd) {
  int error = errno;
  if (fd >= 0) rd_close_in_child(fd);
  rd_fork_unlock();
  errno = error;
  return fd;
}

static int watched_socket(int domain, int type, int protocol) {
  rd_fork_lock();
  return report(libc_socket(domain, type | SOCK_CLOEXEC, protocol));
}

// It is safe to hold the lock across accept, because UCX's listeners never block.
static int watched_accept(int listener, struct sockaddr *address, socklen_t *length) {
  rd_fork_lock();
  return report(accept4(listener, address, length, SOCK_CLOEXEC));
}

// glibc has already added the library's base to each address in its dynamic section.
static ElfW(Xword) dynamic_entry(const struct link_map *library, ElfW(Sxword) tag) {
  for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// The page stays writable, since it may also hold the library's variables.
static void overwrite(void **slot, void *function) {
  uintptr_t page = (uintptr_t)getpagesize();
  if (mprotect((void *)((uintptr_t)slot & -page), page, PROT_READ | PROT_WRITE) == 0) *slot = function;
}

static void replace_imports(const struct link_map *library, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag) {
  const ElfW(Sym) *symbols = (const void *)dynamic_entry(library, DT_SYMTAB);
  const char *names = (const void *)dynamic_entry(library, DT_STRTAB);
  const ElfW(Rela) *imports = (const void *)dynamic_entry(library, table_tag);
  size_t count = dynamic_entry(library, size_tag) / sizeof *imports;
  for (size_t i = 0; i < count; i++) {
    const char *name = names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name;
    void **slot = (void **)(library->l_addr + imports[i].r_offset);
    if (slot == (void **)&libc_socket) continue;
    if (strcmp(name, "socket") == 0) overwrite(slot, watched_socket);
    if (strcmp(name, "accept") == 0) overwrite(slot, watched_accept);
  }
}

void rd_watch_ucx_sockets(void) {
  Dl_info info;
  struct link_map *libucs;
  if (ucs_log_init == NULL || !dladdr1(ucs_log_init, &info, (void **)&libucs, RTLD_DL_LINKMAP)) return;
  // A call goes through the first table, or with -fno-plt through the second.
  replace_imports(libucs, DT_JMPREL, DT_PLTRELSZ);
  replace_imports(libucs, DT_RELA, DT_RELASZ);
}
