package chunk

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/kvstore"
)

// Read fills dst, which must be exactly as large, with a box of the array. Raw
// chunks land in it with no copy between, unless their rows are under 64 bytes.
// After an error its contents are unspecified.
func Read[T Element](ctx context.Context, a *Array, box Box, dst []T) error {
	w, err := windowOf(a, box, dst)
	if err != nil {
		return err
	}
	read := a.readChunk
	if a.shards != nil {
		read = a.readShard
	}
	err = a.eachKey(ctx, w, func(ctx context.Context, key string, o overlap) error {
		err := read(ctx, key, o)
		if errors.Is(err, kvstore.ErrNotFound) {
			o.fill(a.fill)
			return nil
		}
		return err
	})
	if a.dataType == Bool {
		// Go's bool can hold nothing else.
		for i, b := range w.bytes {
			w.bytes[i] = min(b, 1)
		}
	}
	return err
}

func (a *Array) readChunk(ctx context.Context, key string, o overlap) error {
	if !a.chunks.raw() {
		decoded, _, err := a.load(ctx, key)
		if err == nil {
			o.copyFrom(decoded, 0)
		}
		return err
	}
	var f fetch
	f.addRaw(o, 0)
	info, err := a.store.GetParts(ctx, key, f.parts, kvstore.Clamp())
	if err == nil {
		err = a.chunks.checkStored(info.Size)
	}
	if err != nil {
		return err
	}
	return f.finish(ctx)
}

// load returns a whole chunk, decoded.
func (a *Array) load(ctx context.Context, key string) ([]byte, kvstore.Generation, error) {
	stored, info, err := a.store.Get(ctx, key, kvstore.Range(0, a.chunks.bound(len(a.chunks.codecs))), kvstore.Clamp())
	if err == nil {
		err = a.chunks.checkStored(info.Size)
	}
	if err != nil {
		return nil, kvstore.Generation{}, err
	}
	decoded, err := a.chunks.decode(stored)
	return decoded, info.Generation, err
}

// fetch is one vectored read, and what is left to do once its bytes have come.
type fetch struct {
	parts   []kvstore.Part
	after   []func() error
	scratch int64
}

// addRaw adds a raw chunk that is stored at offset.
func (f *fetch) addRaw(o overlap, offset int64) {
	if o.direct() {
		for start, run := range o.runs() {
			f.parts = append(f.parts, kvstore.Part{Offset: offset + start, Buf: run})
		}
		return
	}
	start, end := o.span()
	f.addCopied(offset+start, end-start, func(stored []byte) error {
		o.copyFrom(stored, start)
		return nil
	})
}

func (f *fetch) addCopied(offset, size int64, use func(stored []byte) error) {
	stored := make([]byte, size)
	f.parts = append(f.parts, kvstore.Part{Offset: offset, Buf: stored})
	f.after = append(f.after, func() error { return use(stored) })
	f.scratch += size
}

func (f *fetch) finish(ctx context.Context) error {
	for _, step := range f.after {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := step(); err != nil {
			return err
		}
	}
	*f = fetch{}
	return nil
}
