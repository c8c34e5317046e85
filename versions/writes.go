package versions

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// A transaction's write methods are like the client's of the same names. A condition is about the key as the transaction
// sees it. A write that fails stages nothing, and the transaction goes on.

// write is one put or delete on its way into a transaction.
type write struct {
	compound.Entry
	isDelete bool
	parts    [][]byte
	options  []kvstore.WriteOption
	err      error
}

// Put stages a value, and returns its generation. It takes no TTL and no pin, since a value lasts as long as its versions.
func (t *Transaction) Put(ctx context.Context, key string, value []byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	return t.PutParts(ctx, key, [][]byte{value}, opts...)
}

// PutParts is Put of the value that these buffers make up, in order.
func (t *Transaction) PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	writes := []write{{Entry: compound.Entry{Key: key}, parts: parts, options: opts}}
	err := t.write(ctx, writes, t.storeValues)
	return writes[0].Generation, err
}

// PutFrom is Put of all that r has. It keeps up to 64 MiB of that in memory.
func (t *Transaction) PutFrom(ctx context.Context, key string, r io.Reader, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	start, err := io.ReadAll(io.LimitReader(r, minStreamed))
	if err != nil {
		return kvstore.Generation{}, err
	} else if len(start) < minStreamed {
		return t.Put(ctx, key, start, opts...)
	}
	writes := []write{{Entry: compound.Entry{Key: key}, options: opts}}
	err = t.write(ctx, writes, func(ctx context.Context, _ []write) {
		if w := &writes[0]; w.err == nil {
			w.Layout, w.err = t.draft.WriteFrom(ctx, io.MultiReader(bytes.NewReader(start), r))
		}
	})
	return writes[0].Generation, err
}

// minStreamed is the length from which a value is worth the buffers of a stream.
const minStreamed = 1 << 20

// Delete stages the removal of a key. A missing key is no error, unless a condition says so.
func (t *Transaction) Delete(ctx context.Context, key string, opts ...kvstore.WriteOption) error {
	return t.DeleteBatch(ctx, []kvstore.Write{{Key: key, Options: opts}})
}

// PutBatch runs any number of puts on all nodes at once, sets each one's result, and returns the first of their errors.
func (t *Transaction) PutBatch(ctx context.Context, batch []kvstore.Write) error {
	return t.writeBatch(ctx, batch, false)
}

// DeleteBatch is PutBatch for deletes.
func (t *Transaction) DeleteBatch(ctx context.Context, batch []kvstore.Write) error {
	return t.writeBatch(ctx, batch, true)
}

func (t *Transaction) writeBatch(ctx context.Context, batch []kvstore.Write, isDelete bool) error {
	writes := make([]write, len(batch))
	for i, item := range batch {
		writes[i] = write{Entry: compound.Entry{Key: item.Key}, isDelete: isDelete, parts: [][]byte{item.Value}, options: item.Options}
	}
	err := t.write(ctx, writes, t.storeValues)
	for i := range batch {
		batch[i].Generation, batch[i].Err = writes[i].Generation, writes[i].err
	}
	return err
}

// DeleteRange stages the removal of the keys in [start, end). An empty end is no limit. With two empty bounds it removes all
// keys, in no time however many they are.
func (t *Transaction) DeleteRange(ctx context.Context, start, end string) error {
	if start == "" && end == "" && !t.draft.HasJoined() {
		return t.clear(ctx)
	}
	var batch []kvstore.Write
	for entry, err := range request.Entries(ctx, t, kvstore.Query{Start: start, End: end}) {
		if err != nil {
			return err
		}
		batch = append(batch, kvstore.Write{Key: entry.Key})
	}
	return t.DeleteBatch(ctx, batch)
}

func (t *Transaction) clear(ctx context.Context) error {
	t.calls.RLock()
	defer t.calls.RUnlock()
	if err := t.check(ctx); err != nil {
		return err
	}
	var unused []compound.Layout
	s := &t.staged
	s.mu.Lock()
	s.changes.Ascend(func(c *change) bool {
		unused = c.appendOwnLayout(unused)
		return true
	})
	s.changes.Clear(false)
	s.root, s.cleared = hidden.Name{}, true
	s.mu.Unlock()
	t.draft.Discard(ctx, unused)
	return nil
}

// appendOwnLayout appends the layout of a change that is being replaced, if nothing else can refer to its pieces. Those of a
// merged change could be merged again.
func (c *change) appendOwnLayout(layouts []compound.Layout) []compound.Layout {
	if c == nil || c.merged {
		return layouts
	}
	return append(layouts, c.Layout)
}

var errLifetime = fmt.Errorf("%w: a value in a version takes no TTL and no pin, since it lasts as long as the version", errors.ErrUnsupported)

// write gives each write its result, and returns the first error. store stores the values of those that have no error.
func (t *Transaction) write(ctx context.Context, writes []write, store func(context.Context, []write)) (first error) {
	t.calls.RLock()
	defer t.calls.RUnlock()
	for i := range writes {
		w := &writes[i]
		options := request.NewWriteOptions(w.options...)
		w.err = cmp.Or(request.CheckWrite(w.Key, &options), t.check(ctx))
		if !w.isDelete {
			w.Meta = slices.Clone(options.Meta)
		}
		if !w.isDelete && (options.TTL != 0 || options.Pinned) {
			w.err = cmp.Or(w.err, errLifetime)
		}
	}
	checked := slices.Clone(writes)
	store(ctx, writes)
	if len(writes) == 1 || !slices.ContainsFunc(writes, func(w write) bool { return errors.Is(w.err, kvstore.ErrFull) }) {
		return t.stageAll(ctx, writes)
	}
	// The values may fit one at a time, since each frees the one that it replaces.
	var full error
	t.discard(ctx, writes)
	copy(writes, checked)
	for i := range writes {
		writes[i].err = cmp.Or(writes[i].err, full)
		store(ctx, writes[i:i+1])
		err := t.stageAll(ctx, writes[i:i+1])
		if errors.Is(err, kvstore.ErrFull) {
			full = err
		}
		first = cmp.Or(first, err)
	}
	return first
}

// discard frees the values that writes have stored.
func (t *Transaction) discard(ctx context.Context, writes []write) {
	layouts := make([]compound.Layout, len(writes))
	for i := range writes {
		layouts[i] = writes[i].Layout
	}
	t.draft.Discard(ctx, layouts)
}

// stageAll stages the writes that have no error, and frees the values that those replace or that fail. It returns the first error.
func (t *Transaction) stageAll(ctx context.Context, writes []write) (first error) {
	var unused []compound.Layout
	for i := range writes {
		w := &writes[i]
		var replaced *change
		if w.err == nil {
			replaced, w.err = t.stage(ctx, w)
		}
		unused = replaced.appendOwnLayout(unused)
		if w.err != nil {
			unused = append(unused, w.Layout)
		}
		first = cmp.Or(first, w.err)
	}
	t.draft.Discard(ctx, unused)
	return first
}

// storeValues copies the short values into their entries, and stores the others as pieces.
func (t *Transaction) storeValues(ctx context.Context, writes []write) {
	var values []compound.Value
	var long []*write
	for i := range writes {
		w := &writes[i]
		memory := request.SrcMemory(w.options)
		switch {
		case w.err != nil || w.isDelete:
		case compound.SizeOf(w.parts) > compound.MaxInline:
			values, long = append(values, compound.Value{Parts: w.parts, Memory: memory}), append(long, w)
		default:
			w.Inline, w.err = compound.JoinOnHost(t.store, w.parts, memory)
		}
	}
	if len(values) == 0 {
		return
	}
	_ = t.draft.WriteValues(ctx, values) // Each has its own error.
	for i, w := range long {
		w.Layout, w.err = values[i].Layout, values[i].Err
	}
}

// stage adds a write to the changes if its condition holds, and returns the change that it has replaced.
func (t *Transaction) stage(ctx context.Context, w *write) (replaced *change, _ error) {
	options, s := request.NewWriteOptions(w.options...), &t.staged
	var stored *compound.Entry
	if options.Condition != request.ConditionNone {
		var err error
		stored, err = s.tree.Get(ctx, t.draft.Base.Root.Name, w.Key)
		if err != nil {
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var current kvstore.Generation
	if staged, found := s.changes.Get(changeAt(w.Key)); found {
		current = staged.Generation
	} else if stored != nil && !s.cleared {
		current = stored.Generation
	}
	if !options.Allows(current) {
		return nil, kvstore.ErrConflict
	}
	if !w.isDelete {
		w.Generation = t.generations.Next(time.Now())
	}
	replaced, _ = s.changes.ReplaceOrInsert(&change{Entry: w.Entry})
	return replaced, nil
}
