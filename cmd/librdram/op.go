package main

// #include "rdram.h"
import "C"

import (
	"cmp"
	"fmt"
	"math/bits"
	"time"
	"unsafe"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// maxBytes is more than any process can address.
const maxBytes = 1 << 47

// sliceOf returns a C array as a slice, with no copy. It refuses NULL with a count above 0, and a count that no array
// could have.
func sliceOf[T any](first *T, count C.size_t) ([]T, error) {
	if first == nil && count > 0 || uintptr(count) > maxBytes/unsafe.Sizeof(*first) {
		return nil, invalid("a length of %d at address %p", count, first)
	}
	if count == 0 {
		return []T{}, nil // not nil, for which the client would allocate a destination
	}
	return unsafe.Slice(first, count), nil
}

// textOf copies a key or a bound of a range. A bound may be a little longer than a user's longest key, since a page of a
// listing can end at a hidden one.
func textOf(b C.rdram_bytes) (string, error) {
	if b.size > C.size_t(request.MaxBound) {
		return "", fmt.Errorf("%w: a key or bound of %d bytes; the limit is %d", kvstore.ErrTooLarge, b.size, kvstore.MaxKeySize)
	}
	text, err := sliceOf((*byte)(b.data), b.size)
	return string(text), err
}

// op is a decoded rdram_op. key is a copy; data, meta and the parts' buffers are the caller's memory. Results are
// written to raw.
type op struct {
	raw        *C.rdram_op
	key        string
	data, meta []byte
	parts      []kvstore.Part
	// err is the op's result.
	err error
}

// The sets of flags that a verb may accept.
const (
	rangeFlags     = C.RDRAM_RANGE | C.RDRAM_FROM | C.RDRAM_SUFFIX
	readFlags      = rangeFlags | C.RDRAM_CLAMP | C.RDRAM_IF_MATCH | C.RDRAM_IF_NONE_MATCH | C.RDRAM_LASTING
	conditionFlags = C.RDRAM_IF_MATCH | C.RDRAM_IF_ABSENT
	writeFlags     = conditionFlags | C.RDRAM_PIN | C.RDRAM_LASTING | C.RDRAM_WHOLE
)

// has reports whether any of flags is set.
func (o *op) has(flags C.uint32_t) bool { return o.raw.flags&flags != 0 }

// decode checks o.raw, and sets the other fields from it.
func (o *op) decode() error {
	raw := o.raw
	if err := o.checkFlags(); err != nil {
		return err
	}
	var keyErr, dataErr, metaErr error
	o.key, keyErr = textOf(raw.key)
	o.data, dataErr = sliceOf((*byte)(raw.data), raw.size)
	o.meta, metaErr = sliceOf((*byte)(raw.meta), raw.meta_size)
	parts, err := sliceOf(raw.parts, raw.part_count)
	o.parts = make([]kvstore.Part, len(parts))
	for i := 0; i < len(parts) && err == nil; i++ {
		o.parts[i].Offset = int64(parts[i].offset)
		o.parts[i].Buf, err = sliceOf((*byte)(parts[i].data), parts[i].size)
	}
	return cmp.Or(keyErr, dataErr, metaErr, err)
}

// checkFlags refuses any flag or field that the op's verb would ignore. Silently ignoring a condition, above all, could
// overwrite data.
func (o *op) checkFlags() error {
	raw, none := o.raw, C.rdram_generation{}
	v, known := verbs[raw.verb]
	switch {
	case !known:
		return invalid("verb %d is unknown", raw.verb)
	case raw.reserved != [3]C.uint64_t{}:
		return invalid("the reserved fields are not zero")
	case raw.flags&^v.flags != 0 || bits.OnesCount(uint(raw.flags&rangeFlags)) > 1 || raw.flags&conditionFlags == conditionFlags:
		return invalid("verb %d does not take flags %#x", raw.verb, raw.flags)
	case raw.if_match != none && !o.has(C.RDRAM_IF_MATCH), raw.if_none_match != none && !o.has(C.RDRAM_IF_NONE_MATCH):
		return invalid("a generation is set without its flag")
	// A verb's set of flags also tells its kind: writeFlags means that it writes a value, and readFlags that it reads one.
	case raw.ttl_ms != 0 && v.flags != writeFlags, raw.hold_ms != 0 && v.flags&readFlags != readFlags:
		return invalid("only a write of a value takes ttl_ms, and only a read of one hold_ms")
	case raw.memory > C.RDRAM_MEMORY_GAUDI, raw.memory != 0 && v.flags != writeFlags && v.flags&readFlags != readFlags:
		return invalid("verb %d does not take memory type %d", raw.verb, raw.memory)
	case raw.parts != nil && (raw.size != 0 || o.has(rangeFlags)):
		return invalid("parts take the place of data and of a range")
	}
	// The fields are in the order of the uses constants below.
	for i, f := range [...]struct {
		name string
		set  bool
	}{
		{"key", raw.key.size != 0}, {"data", raw.size != 0}, {"parts", raw.parts != nil}, {"meta", raw.meta_size != 0},
		{"query", raw.query != nil}, {"handle", raw.handle != 0},
		{"offset", raw.offset != 0 && !o.has(C.RDRAM_RANGE|C.RDRAM_FROM)},
		{"length", raw.length != 0 && !o.has(C.RDRAM_RANGE|C.RDRAM_SUFFIX)},
	} {
		if f.set && v.fields&(1<<i) == 0 {
			return invalid("verb %d with flags %#x does not use %s", raw.verb, raw.flags, f.name)
		}
	}
	return nil
}

// The fields of an op that a verb may use.
const (
	usesKey = 1 << iota
	usesData
	usesParts
	usesMeta
	usesQuery
	usesHandle
	usesOffset
	usesLength

	// usesValue is for the verbs that read or write a value, which all have a key and a meta.
	usesValue = usesKey | usesMeta
)

// generationOf and cGeneration convert between the two forms of a generation, which are the same 16 bytes.
func generationOf(g C.rdram_generation) kvstore.Generation {
	return *(*kvstore.Generation)(unsafe.Pointer(&g))
}

func cGeneration(g kvstore.Generation) C.rdram_generation {
	return *(*C.rdram_generation)(unsafe.Pointer(&g))
}

// appendIf appends option to opts if it is wanted.
func appendIf[T any](opts []T, wanted bool, option T) []T {
	if wanted {
		return append(opts, option)
	}
	return opts
}

// readOptions translates the op's flags and fields into the client's options. checkFlags has made sure that at most one
// of them selects a range.
func (o *op) readOptions() (opts []kvstore.ReadOption) {
	raw := o.raw
	opts = appendIf(opts, o.has(C.RDRAM_RANGE), kvstore.Range(int64(raw.offset), int64(raw.length)))
	opts = appendIf(opts, o.has(C.RDRAM_FROM), kvstore.From(int64(raw.offset)))
	opts = appendIf(opts, o.has(C.RDRAM_SUFFIX), kvstore.Suffix(int64(raw.length)))
	opts = appendIf(opts, o.has(C.RDRAM_CLAMP), kvstore.Clamp())
	opts = appendIf(opts, o.has(C.RDRAM_IF_MATCH), kvstore.IfMatch(generationOf(raw.if_match)))
	opts = appendIf(opts, o.has(C.RDRAM_IF_NONE_MATCH), kvstore.IfNoneMatch(generationOf(raw.if_none_match)))
	opts = appendIf(opts, o.has(C.RDRAM_LASTING), request.NonEvictableRead)
	opts = appendIf(opts, raw.memory != 0, kvstore.DstMemory(kvstore.MemoryType(raw.memory)))
	return appendIf(opts, raw.hold_ms != 0, kvstore.Hold(durationOf(raw.hold_ms)))
}

// writeOptions is readOptions for a write or a delete. The options refer to the caller's meta, and do not copy it.
func (o *op) writeOptions() []kvstore.WriteOption {
	var condition kvstore.WriteOption
	if o.has(C.RDRAM_IF_MATCH) {
		condition = kvstore.IfGeneration(generationOf(o.raw.if_match))
	} else if o.has(C.RDRAM_IF_ABSENT) {
		condition = kvstore.IfAbsent()
	}
	opts := []kvstore.WriteOption{condition, kvstore.Meta(o.meta), kvstore.SrcMemory(kvstore.MemoryType(o.raw.memory))}
	opts = appendIf(opts, o.raw.ttl_ms != 0, kvstore.TTL(durationOf(o.raw.ttl_ms)))
	opts = appendIf(opts, o.has(C.RDRAM_PIN), kvstore.Pinned())
	opts = appendIf(opts, o.has(C.RDRAM_WHOLE), kvstore.Whole())
	return appendIf(opts, o.has(C.RDRAM_LASTING), request.NonEvictableWrite)
}

// durationOf converts milliseconds without overflow. Too large a number becomes [kvstore.Forever], and a negative
// number stays negative.
func durationOf(milliseconds C.int64_t) time.Duration {
	if int64(milliseconds) > kvstore.Forever.Milliseconds() {
		return kvstore.Forever
	}
	return time.Duration(max(milliseconds, -1)) * time.Millisecond
}

// expiryAndPin returns the fields expires_ms and pinned of a result or an entry.
func expiryAndPin(info kvstore.Info) (expires C.int64_t, pinned C.uint64_t) {
	if info.Pinned {
		pinned = 1
	}
	return C.int64_t(request.Millis(info.Expires)), pinned
}

// setRead stores the result of a read of count bytes, and copies as much of the value's meta as fits the caller's
// buffer.
func (o *op) setRead(count int64, info kvstore.Info) {
	r := &o.raw.result
	r.count, r.value_size, r.generation = C.uint64_t(count), C.uint64_t(info.Size), cGeneration(info.Generation)
	r.meta_size = C.uint32_t(len(info.Meta))
	r.expires_ms, r.pinned = expiryAndPin(info)
	copy(o.meta, info.Meta)
}

// setWritten stores the result of a write. It passes err through, so that it can wrap the client's call.
func (o *op) setWritten(g kvstore.Generation, err error) error {
	o.raw.result.generation = cGeneration(g)
	return err
}

// setHandle gives the caller a new handle for object.
func (o *op) setHandle(object any, release func()) {
	o.raw.result.handle = newHandle(object, release)
}
