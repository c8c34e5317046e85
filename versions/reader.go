package versions

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Reader has the read methods of a [Snapshot] and of a [Transaction]. Each is like the client's method of the same name, on
// the keys of the version. A value that is gone gives [kvstore.ErrDataLost], never [kvstore.ErrNotFound].
//
// A value keeps its generation in every version that shares it. [kvstore.Hold] also checks that all of the value is there.
type Reader struct {
	store  compound.Store
	name   string
	staged staging
	ended  atomic.Bool
}

func (r *Reader) init(store compound.Store, name string, tree *compound.Tree, root hidden.Name) {
	r.store, r.name = store, name
	r.staged.init(tree, root)
}

// check returns the error of any call that is made now.
func (r *Reader) check(ctx context.Context) error {
	if r.ended.Load() || r.store.Alive().Err() != nil {
		return kvstore.ErrClosed
	}
	return ctx.Err()
}

// Get returns key's value, or a range of it, in a new slice.
func (r *Reader) Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	batch := []kvstore.Read{{Key: key, Options: opts}}
	err := r.GetBatch(ctx, batch)
	return batch[0].Value, batch[0].Info, err
}

// GetInto is Get into dst, and returns how many bytes it read.
func (r *Reader) GetInto(ctx context.Context, key string, dst []byte, opts ...kvstore.ReadOption) (int, kvstore.Info, error) {
	if dst == nil {
		dst = []byte{} // For nil, the batch would allocate.
	}
	batch := []kvstore.Read{{Key: key, Options: opts, Dst: dst}}
	err := r.GetBatch(ctx, batch)
	return len(batch[0].Value), batch[0].Info, err
}

// Stat is Get without the bytes.
func (r *Reader) Stat(ctx context.Context, key string, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	batch := []kvstore.Read{{Key: key, Options: opts}}
	err := r.StatBatch(ctx, batch)
	return batch[0].Info, err
}

// GetBatch runs any number of gets on all nodes at once, sets each one's result, and returns the first of their errors.
func (r *Reader) GetBatch(ctx context.Context, batch []kvstore.Read) error {
	return r.run(ctx, batch, func(item *kvstore.Read, options request.ReadOptions) ([]kvstore.Part, error) {
		offset, length, err := options.Select(item.Info.Size, item.Info.Generation)
		switch {
		case err != nil:
			return nil, err
		case item.Dst == nil:
			item.Value = make([]byte, length)
		case length > int64(len(item.Dst)):
			return nil, io.ErrShortBuffer
		default:
			item.Value = item.Dst[:length]
		}
		return []kvstore.Part{{Offset: offset, Buf: item.Value}}, nil
	})
}

// StatBatch is GetBatch without the bytes.
func (r *Reader) StatBatch(ctx context.Context, batch []kvstore.Read) error {
	return r.run(ctx, batch, func(item *kvstore.Read, options request.ReadOptions) ([]kvstore.Part, error) {
		_, _, err := options.Select(item.Info.Size, item.Info.Generation)
		return nil, err
	})
}

// GetParts fills many buffers, each from its own offset of key's value. It moves only their bytes.
func (r *Reader) GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	batch := []kvstore.Read{{Key: key, Options: opts}}
	err := r.run(ctx, batch, func(item *kvstore.Read, options request.ReadOptions) ([]kvstore.Part, error) {
		// The conditions apply even if there are no parts.
		options.Extent, options.Offset, options.Length = request.ExtentRange, 0, 0
		_, _, err := options.Select(item.Info.Size, item.Info.Generation)
		wanted := make([]kvstore.Part, len(parts))
		for i := 0; i < len(parts) && err == nil; i++ {
			var length int64
			options.Offset, options.Length = parts[i].Offset, int64(len(parts[i].Buf))
			wanted[i].Offset, length, err = options.Select(item.Info.Size, item.Info.Generation)
			wanted[i].Buf, parts[i].N = parts[i].Buf[:length], int(length)
		}
		return wanted, err
	})
	for i := 0; i < len(parts) && err != nil; i++ {
		parts[i].N = 0
	}
	return batch[0].Info, err
}

// chooseParts applies a read's options to the value that its Info describes, and returns the buffers to fill.
type chooseParts func(*kvstore.Read, request.ReadOptions) ([]kvstore.Part, error)

// maxReadTries bounds how often a read starts over because its own transaction has replaced the value.
const maxReadTries = 100

// run gives each read of a batch its result. Their pieces share their round trips.
func (r *Reader) run(ctx context.Context, batch []kvstore.Read, choose chooseParts) (first error) {
	var pieces []compound.Read
	ends := make([]int, len(batch))
	for i := range batch {
		pieces, batch[i].Err = r.plan(ctx, pieces, &batch[i], choose)
		ends[i] = len(pieces)
	}
	_ = compound.ReadPieces(ctx, r.store, pieces) // Each has its own error.
	var start int
	for i := range batch {
		item := &batch[i]
		for _, piece := range pieces[start:ends[i]] {
			item.Err = cmp.Or(item.Err, piece.Err)
		}
		start = ends[i]
		for try := 0; try < maxReadTries && r.wasReplaced(ctx, item); try++ {
			again, err := r.plan(ctx, nil, item, choose)
			item.Err = cmp.Or(err, compound.ReadPieces(ctx, r.store, again))
		}
		if item.Err != nil {
			item.Value = nil
		}
		first = cmp.Or(first, item.Err)
	}
	return first
}

// wasReplaced reports whether a read has failed because a put of its own transaction has freed the value meanwhile.
func (r *Reader) wasReplaced(ctx context.Context, item *kvstore.Read) bool {
	if !errors.Is(item.Err, compound.ErrPieceGone) {
		return false
	}
	e, err := r.staged.get(ctx, item.Key)
	return r.ended.Load() || err == nil && (e == nil || e.Generation != item.Info.Generation)
}

// plan finds a read's value and sets its Info. It fills the buffers of an inline value, and appends the reads of any other.
func (r *Reader) plan(ctx context.Context, pieces []compound.Read, item *kvstore.Read, choose chooseParts) ([]compound.Read, error) {
	item.Value, item.Info = nil, kvstore.Info{}
	options, memory := request.NewReadOptions(item.Options...), request.DstMemory(item.Options)
	e, err := r.find(ctx, item.Key, &options)
	if err != nil {
		return pieces, err
	}
	item.Info = e.Info()
	parts, err := choose(item, options)
	if err != nil {
		return pieces, err
	}
	if len(e.Layout.Numbers) == 0 {
		for _, part := range parts {
			err = cmp.Or(err, compound.FillFromHost(r.store, part.Buf, memory, e.Inline[part.Offset:]))
		}
		return pieces, err
	}
	if options.Hold > 0 {
		pieces = e.Layout.AppendStats(pieces, r.name, request.ReadOptions{Hold: options.Hold})
	}
	return r.staged.tree.AppendReads(pieces, e, parts, memory), nil
}

// find checks a read's arguments, and returns the entry of a key that has a value.
func (r *Reader) find(ctx context.Context, key string, options *request.ReadOptions) (*compound.Entry, error) {
	if err := cmp.Or(request.CheckRead(key, options), r.check(ctx)); err != nil {
		return nil, err
	}
	e, err := r.staged.get(ctx, key)
	if err == nil && !e.Exists() {
		return nil, kvstore.ErrNotFound
	}
	return e, err
}

// Stream returns a reader of key's whole value, into the host's memory. It reads up to 64 MiB ahead, from all nodes at once.
// ctx bounds all of its reads.
func (r *Reader) Stream(ctx context.Context, key string) (io.Reader, kvstore.Info, error) {
	e, err := r.find(ctx, key, new(request.ReadOptions))
	if err != nil {
		return nil, kvstore.Info{}, err
	}
	return r.staged.tree.NewReader(ctx, e), e.Info(), nil
}

// List returns the first page of the keys that q selects. Only an empty Next ends the listing.
func (r *Reader) List(ctx context.Context, q kvstore.Query) (page kvstore.Page, _ error) {
	if err := cmp.Or((&request.List{Query: q}).Check(), r.check(ctx)); err != nil {
		return page, err
	}
	c := &cursor{ctx: ctx, staged: &r.staged}
	page.Next = request.ListPage(c, q, func(kvstore.Entry) bool { return true }, func(e kvstore.Entry) bool {
		page.Entries = append(page.Entries, e)
		return true
	})
	if c.err != nil {
		return kvstore.Page{}, c.err
	}
	return page, nil
}

// cursor implements [request.Cursor]. An error ends the keys early, and is left in err.
type cursor struct {
	ctx    context.Context
	staged *staging
	at     *compound.Entry
	err    error
}

func (c *cursor) Seek(key string) bool {
	c.at, c.err = c.staged.seek(c.ctx, key)
	return c.at != nil
}

func (c *cursor) Next() bool           { return c.Seek(c.at.Key + "\x00") }
func (c *cursor) Entry() kvstore.Entry { return kvstore.Entry{Key: c.at.Key, Info: c.at.Info()} }
