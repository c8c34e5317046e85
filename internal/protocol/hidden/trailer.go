package hidden

import (
	"encoding/binary"
	"slices"

	"github.com/remotedram/remotedram/kvstore"
)

// TrailerSize is how much longer the stored meta of a compound value is than its user's.
const TrailerSize = 8 + 1 + len(marker)

// The forms of a compound value, as its trailer has them.
const (
	Striped   = 's'
	Versioned = 'v'
)

// WithTrailer returns the meta to store for a compound value of a form and a size. It does not change meta.
func WithTrailer(meta []byte, form byte, size int64) []byte {
	stored := binary.LittleEndian.AppendUint64(slices.Clip(meta), uint64(size))
	return append(append(stored, form), marker...)
}

// HasTrailer reports whether a stored meta is that of a compound value.
func HasTrailer(meta []byte) bool {
	return len(meta) >= TrailerSize && string(meta[len(meta)-len(marker):]) == marker
}

// SizeOf returns the size that users see of the value with a stored meta, and whether that value is compound.
func SizeOf(meta []byte) (size int64, isCompound bool) {
	if !HasTrailer(meta) {
		return 0, false
	}
	return int64(binary.LittleEndian.Uint64(meta[len(meta)-TrailerSize:]) &^ (1 << 63)), true
}

// Describe turns the description of a stored value into the one that users get. It changes only that of a compound value.
func Describe(info *kvstore.Info) {
	if !HasTrailer(info.Meta) {
		return
	}
	own := len(info.Meta) - TrailerSize
	trailer := info.Meta[own:]
	info.Size, _ = SizeOf(info.Meta)
	info.Striped = trailer[8] == Striped
	info.Versioned = !info.Striped
	info.Meta = info.Meta[:own:own]
	if own == 0 {
		info.Meta = nil
	}
}
