package kvstore

import (
	"fmt"

	"github.com/remotedram/remotedram/internal/base/option"
)

// MemoryType says whether a buffer is in host memory or on an accelerator. Make a slice of an accelerator's memory with
// unsafe.Slice.
type MemoryType uint8

// The memory types. With MemoryAuto the client asks UCX for the type of each buffer.
const (
	MemoryAuto MemoryType = iota
	MemoryHost
	MemoryCUDA
	MemoryROCm
	MemoryGaudi
)

// String returns UCX's name for the type, or "auto".
func (t MemoryType) String() string {
	if names := [...]string{"auto", "host", "cuda", "rocm", "gaudi"}; int(t) < len(names) {
		return names[t]
	}
	return fmt.Sprintf("type %d", uint8(t))
}

// DstMemory states the type of the buffers that a read fills. [MemoryHost] saves the cost of asking UCX. An
// accelerator's type makes the read fail if UCX does not support that type, whereas [MemoryAuto] would then treat the
// buffers as host memory.
func DstMemory(t MemoryType) ReadOption {
	return readOption(option.ReadFields{Kind: option.DstMemory, Length: int64(t)})
}

// SrcMemory is [DstMemory] for the buffers of a write. Deletes ignore it.
func SrcMemory(t MemoryType) WriteOption {
	return writeOption(option.WriteFields{Kind: option.SrcMemory, Memory: uint8(t)})
}
