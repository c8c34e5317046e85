package chunk

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/kvstore"
)

// Read fills dst with a box of the array. dst must have exactly the box's size. Chunks without codecs are read straight
// into dst, unless their rows are under 64 bytes. After an error, the contents of dst are unspecified.
func Read[T Element](ctx context.Context, a *Array, box Box, dst []T) error {
	buf, err := newBoxBuffer(a, box, dst)
	if err != nil {
		return err
	}
	read := a.readChunk
	if a.shards != nil {
		read = a.readShard
	}
	err = a.eachKey(ctx, buf, func(ctx context.Context, key string, o overlap) error {
		err := read(ctx, key, o)
		if errors.Is(err, kvstore.ErrNotFound) {
			o.fill(a.fill)
			return nil
		}
		return err
	})
	if a.dataType == Bool {
		// A Go bool must be 0 or 1, but a stored byte may be anything.
		for i, b := range buf.bytes {
			buf.bytes[i] = min(b, 1)
		}
	}
	return err
}

// readChunk reads the overlap from a key that is one chunk. It fetches only the needed bytes of a raw chunk, and any
// other chunk whole.
func (a *Array) readChunk(ctx context.Context, key string, o overlap) error {
	if !a.chunks.raw() {
		decoded, _, err := a.loadChunk(ctx, key)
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

// loadChunk returns a whole chunk, decoded, and its generation. It never fetches more bytes than a valid chunk has.
func (a *Array) loadChunk(ctx context.Context, key string) ([]byte, kvstore.Generation, error) {
	stored, info, err := a.store.Get(ctx, key, kvstore.Range(0, a.chunks.maxStored()), kvstore.Clamp())
	if err == nil {
		err = a.chunks.checkStored(info.Size)
	}
	if err != nil {
		return nil, kvstore.Generation{}, err
	}
	decoded, err := a.chunks.decode(stored)
	return decoded, info.Generation, err
}

// fetch collects the parts of one vectored read. The caller sends the read, and then calls finish.
type fetch struct {
	parts []kvstore.Part
	// pending has, for each part that lands in a scratch buffer, the function that moves it to the caller's buffer.
	// scratchBytes is the total size of those buffers.
	pending      []func() error
	scratchBytes int64
}

// addRaw adds the overlap with a raw chunk that is stored at offset. Long runs are read in place. Short runs are read
// as one span into a scratch buffer.
func (f *fetch) addRaw(o overlap, offset int64) {
	if o.direct() {
		for start, run := range o.runs() {
			f.parts = append(f.parts, kvstore.Part{Offset: offset + start, Buf: run})
		}
		return
	}
	start, end := o.span()
	f.addBuffered(offset+start, end-start, func(stored []byte) error {
		o.copyFrom(stored, start)
		return nil
	})
}

// addBuffered adds a part that is read into a scratch buffer, which finish passes to use.
func (f *fetch) addBuffered(offset, size int64, use func(stored []byte) error) {
	stored := make([]byte, size)
	f.parts = append(f.parts, kvstore.Part{Offset: offset, Buf: stored})
	f.pending = append(f.pending, func() error { return use(stored) })
	f.scratchBytes += size
}

// finish processes the scratch buffers once the read has returned, and empties f for reuse.
func (f *fetch) finish(ctx context.Context) error {
	for _, step := range f.pending {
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
