package kvstore

import (
	"fmt"

	"github.com/remotedram/remotedram/internal/base/option"
)

// MemoryType says where a buffer lies. A slice of an accelerator's memory is made with unsafe.Slice.
type MemoryType uint8

// With MemoryAuto the client asks UCX about each buffer.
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

// DstMemory states the type of the buffers that a read fills. [MemoryHost] spares the question to UCX.
// An accelerator's type makes the read fail if UCX lacks it, where [MemoryAuto] would take the buffers for the host's.
func DstMemory(t MemoryType) ReadOption {
	return readOption(option.ReadFields{Kind: option.DstMemory, Length: int64(t)})
}

// SrcMemory is [DstMemory] for the buffers of a write. Deletes ignore it.
func SrcMemory(t MemoryType) WriteOption {
	return writeOption(option.WriteFields{Kind: option.SrcMemory, Memory: uint8(t)})
}
