package kvstoretest

import (
	"io"
	"math"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// checkSizes stores values on both sides of several sizes at which a client changes how it moves a value.
func checkSizes(k *checker) {
	sizes := []int{0, 1, 9<<20 + 3}
	for _, edge := range []int{256, 4<<10 - 32, 32 << 10, 256 << 10, 512 << 10} {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	for _, size := range sizes {
		value := random(0, size)
		generation := k.put("k", value)
		k.wantValue("k", value, generation)
		dst := make([]byte, size+5)
		n, info, err := k.GetInto(k.ctx, "k", dst)
		k.wantErr(err, nil)
		k.wantBytes(dst[:n], value)
		k.wantInfo(info, size, generation)
		info, err = k.Stat(k.ctx, "k")
		k.wantErr(err, nil)
		k.wantInfo(info, size, generation)
	}
	k.wantErr(k.Delete(k.ctx, "k"), nil)
	k.wantMissing("k")
	k.wantErr(k.Delete(k.ctx, "k"), nil)
}

func checkKeys(k *checker) {
	longest := strings.Repeat("k", kvstore.MaxKeySize)
	keys := []string{"", "\x00", "a", "a\x00", "a/../b", "\xff\xfe", "é\n", longest[1:], longest}
	var generations []kvstore.Generation
	for i, key := range keys {
		k.wantMissing(key)
		generations = append(generations, k.put(key, random(i, 10)))
	}
	for i, key := range keys {
		k.wantValue(key, random(i, 10), generations[i])
	}
}

func checkMeta(k *checker) {
	for _, size := range typicalSizes {
		for _, meta := range [][]byte{random(1, kvstore.MaxMetaSize), {0}, nil} {
			generation := k.put("k", random(0, size), kvstore.Meta(meta))
			k.wantValue("k", random(0, size), generation)
			_, got, err := k.Get(k.ctx, "k")
			k.wantErr(err, nil)
			stat, err := k.Stat(k.ctx, "k")
			k.wantErr(err, nil)
			page, err := k.List(k.ctx, kvstore.Query{})
			k.wantErr(err, nil)
			// The slices are the caller's: later calls must not change them.
			k.put("k", nil, kvstore.Meta(random(2, kvstore.MaxMetaSize)))
			_, _ = k.Stat(k.ctx, "k")
			for _, info := range []kvstore.Info{got, stat, page.Entries[0].Info} {
				k.wantBytes(info.Meta, meta)
				k.wantInfo(info, size, generation)
			}
		}
	}
}

func checkRanges(k *checker) {
	// never marks a range that fails even with Clamp.
	const never = -1
	for _, size := range typicalSizes {
		value, n := random(0, size), int64(size)
		generation := k.put("k", value)
		for _, c := range []struct {
			option kvstore.ReadOption
			// start and end are the bytes that the option selects with Clamp. fits is whether it succeeds without Clamp
			// too.
			start, end int64
			fits       bool
		}{
			{kvstore.Range(0, n), 0, n, true},
			{kvstore.Range(3, 7), 3, 10, true},
			{kvstore.Range(1, n-2), 1, n - 1, true},
			{kvstore.Range(0, 0), 0, 0, true},
			{kvstore.Range(n, 0), n, n, true},
			{kvstore.Range(n+1, 0), n, n, false},
			{kvstore.Range(n-1, 2), n - 1, n, false},
			{kvstore.Range(1, math.MaxInt64), 1, n, false},
			{kvstore.Range(math.MaxInt64, math.MaxInt64), n, n, false},
			{kvstore.From(5), 5, n, true},
			{kvstore.From(n), n, n, true},
			{kvstore.From(n + 1), n, n, false},
			{kvstore.Suffix(9), n - 9, n, true},
			{kvstore.Suffix(0), n, n, true},
			{kvstore.Suffix(n), 0, n, true},
			{kvstore.Suffix(n + 1), 0, n, false},
			{kvstore.Range(-1, 1), never, never, false},
			{kvstore.Range(0, -1), never, never, false},
			{kvstore.From(-1), never, never, false},
			{kvstore.Suffix(math.MinInt64), never, never, false},
		} {
			for clamp, mode := range map[bool]kvstore.ReadOption{false: {}, true: kvstore.Clamp()} {
				got, info, err := k.Get(k.ctx, "k", mode, c.option)
				k.wantInfo(info, size, generation)
				if c.fits || clamp && c.start != never {
					k.wantErr(err, nil)
					k.wantBytes(got, value[c.start:c.end])
				} else {
					k.wantErr(err, kvstore.ErrOutOfRange)
				}
			}
		}
	}
	_, _, err := k.Get(k.ctx, "missing", kvstore.Range(-1, 1))
	k.wantErr(err, kvstore.ErrNotFound)
}

func checkShortBuffer(k *checker) {
	for _, size := range typicalSizes {
		generation := k.put("k", random(0, size))
		// Capacity past a buffer's length is not the store's to use.
		backing := make([]byte, size)
		for _, dst := range [][]byte{nil, backing[:size-1]} {
			n, info, err := k.GetInto(k.ctx, "k", dst)
			k.wantErr(err, io.ErrShortBuffer)
			k.wantInfo(info, size, generation)
			k.wantBytes(dst[:n], nil)
		}
		n, _, err := k.GetInto(k.ctx, "k", backing[:size-1], kvstore.From(1))
		k.wantErr(err, nil)
		k.wantBytes(backing[:n+1], append(random(0, size)[1:], 0))
	}
}

func checkParts(k *checker) {
	for _, size := range typicalSizes {
		value := random(0, size)
		generation, err := k.PutParts(k.ctx, "k", [][]byte{value[:1], nil, value[1 : size/3], value[size/3:]})
		k.wantErr(err, nil)
		k.wantValue("k", value, generation)

		// The parts are out of order, overlapping or empty, and there are more of them than fit one round trip.
		parts := []kvstore.Part{{Offset: int64(size / 2), Buf: make([]byte, size/2)}, {Offset: 2, Buf: make([]byte, size-2)}, {Offset: int64(size)}}
		for i := range 700 {
			parts = append(parts, kvstore.Part{Offset: int64(i * 7919 % (size - 8)), Buf: make([]byte, 8)})
		}
		for _, parts := range [][]kvstore.Part{parts, parts[4:5], nil} {
			info, err := k.GetParts(k.ctx, "k", parts)
			k.wantErr(err, nil)
			k.wantInfo(info, size, generation)
			for _, part := range parts {
				k.wantBytes(part.Buf[:part.N], value[part.Offset:][:len(part.Buf)])
			}
		}

		past := []kvstore.Part{{Offset: int64(size - 3), Buf: make([]byte, 10)}, {Offset: math.MaxInt64, Buf: make([]byte, 1)}}
		_, err = k.GetParts(k.ctx, "k", past)
		k.wantErr(err, kvstore.ErrOutOfRange)
		_, err = k.GetParts(k.ctx, "k", past, kvstore.Clamp())
		k.wantErr(err, nil)
		k.wantBytes(past[0].Buf[:past[0].N], value[size-3:])
		k.wantBytes(past[1].Buf[:past[1].N], nil)
		_, err = k.GetParts(k.ctx, "k", []kvstore.Part{{Offset: -1}}, kvstore.Clamp())
		k.wantErr(err, kvstore.ErrOutOfRange)
		_, err = k.GetParts(k.ctx, "k", parts, kvstore.IfNoneMatch(generation))
		k.wantErr(err, kvstore.ErrConflict)
	}
}

func checkReadConditions(k *checker) {
	var zero kvstore.Generation
	for _, size := range typicalSizes {
		old := k.put("k", random(0, size))
		current := k.put("k", random(0, size))
		for option, want := range map[kvstore.ReadOption]error{
			kvstore.IfMatch(current): nil, kvstore.IfMatch(old): kvstore.ErrConflict, kvstore.IfMatch(zero): kvstore.ErrConflict,
			kvstore.IfNoneMatch(current): kvstore.ErrConflict, kvstore.IfNoneMatch(old): nil, kvstore.IfNoneMatch(zero): nil,
		} {
			got, info, err := k.Get(k.ctx, "k", option)
			k.wantErr(err, want)
			k.wantInfo(info, size, current)
			if want == nil {
				k.wantBytes(got, random(0, size))
			}
			_, err = k.Stat(k.ctx, "missing", option)
			k.wantErr(err, kvstore.ErrNotFound)
		}
		_, _, err := k.Get(k.ctx, "k", kvstore.IfMatch(old), kvstore.From(math.MaxInt64))
		k.wantErr(err, kvstore.ErrConflict)
	}
}
