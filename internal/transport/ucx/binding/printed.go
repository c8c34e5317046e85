//go:build ucx

package binding

// #include <stdio.h>
// #include <stdlib.h>
import "C"

import (
	"runtime"
	"unsafe"
)

// printed returns what describe writes to a C stream. Some of what UCX knows, it tells only in that way.
func printed(describe func(stream *C.FILE)) string {
	var text *C.char
	var size C.size_t
	// The stream keeps both addresses until it is closed.
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&text)
	pinner.Pin(&size)
	stream := C.open_memstream(&text, &size)
	if stream == nil {
		panic("no memory for a C stream")
	}
	describe(stream)
	C.fclose(stream)
	defer C.free(unsafe.Pointer(text))
	return C.GoString(text)
}
