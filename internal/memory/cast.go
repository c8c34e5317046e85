package memory

import "unsafe"

// BytesOf returns the memory of elements, which must hold no pointers.
func BytesOf[T any](elements []T) []byte {
	var one T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(elements))), len(elements)*int(unsafe.Sizeof(one)))
}
