// Package malloc gives tests memory from C's allocator, since a test's own files cannot use cgo.
package malloc

// #include <stdlib.h>
import "C"

import "unsafe"

// Bytes returns size bytes that have not been cleared. The caller must pass them to [Free].
func Bytes(size int) []byte { return unsafe.Slice((*byte)(C.malloc(C.size_t(size))), size) }

// Free frees what [Bytes] has returned.
func Free(b []byte) { C.free(unsafe.Pointer(unsafe.SliceData(b))) }
