package main

// #cgo LDFLAGS: -ldl
// #include "fork.h"
//
// static void close_in_child(int fd) {
//   rd_fork_lock();
//   rd_close_in_child(fd);
//   rd_fork_unlock();
// }
//
// static rd_view *add_view(uintptr_t mapping, size_t mapping_size, uintptr_t start, size_t size) {
//   rd_fork_lock();
//   rd_view *view = rd_view_add(mapping, mapping_size, start, size);
//   rd_fork_unlock();
//   return view;
// }
//
// static void remove_view(rd_view *view) {
//   rd_fork_lock();
//   rd_view_remove(view);
//   rd_fork_unlock();
// }
import "C"

import (
	"github.com/remotedram/remotedram/internal/base/fork"
	"github.com/remotedram/remotedram/internal/base/memory"
)

func init() { fork.SetGuard(forkGuard{}) }

// forkGuard implements [fork.Guard] with the C code of fork.h.
type forkGuard struct{}

func (forkGuard) Forks() uint64 { return uint64(C.rd_forks()) }

func (forkGuard) Delay() (done func()) {
	C.rd_delay_begin()
	return func() { C.rd_delay_end() }
}

func (forkGuard) CloseInChild(fd int) { C.close_in_child(C.int(fd)) }

func (forkGuard) CopyForChild(mapping, view []byte) (release func()) {
	if len(view) == 0 {
		return func() {}
	}
	// The addresses go to C as numbers, because C keeps them after the call returns.
	added := C.add_view(C.uintptr_t(memory.Address(mapping)), C.size_t(len(mapping)), C.uintptr_t(memory.Address(view)), C.size_t(len(view)))
	return func() { C.remove_view(added) }
}
