package compound

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/base/random"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Sink takes the versions of a name, from the oldest to the latest. Each comes as its changes to the one before it, in the
// order of their keys, so a value that several versions share comes once.
type Sink interface {
	// Put must read value to its end.
	Put(key string, meta []byte, size int64, value io.Reader) error
	Delete(key string) error
	// EndVersion follows the changes of a version. The version's Root means nothing to a sink.
	EndVersion(Version) error
}

// Export passes a name's versions to a sink, or only the one that only chooses. Each is whole, whatever is committed or
// dropped meanwhile. It returns the name's settings, as a head with no versions.
func Export(ctx context.Context, s Store, name string, only *Selector, sink Sink) (Head, error) {
	var which Selector
	if only != nil {
		which = *only
	}
	// The last version is opened first, since it alone cannot be left out if it is dropped.
	var head *Head
	last, lease, err := leaseVersion(ctx, s, name, hidden.ReaderLease, Options{}, func(h *Head) (*Version, error) {
		head = h
		return h.Find(which)
	})
	if err != nil {
		return Head{}, err
	}
	defer lease.Release()
	e := exporter{tree: NewTree(s, name), sink: sink}
	defer func() { e.lease.Release() }()
	if only == nil {
		for _, older := range head.Versions[:len(head.Versions)-1] {
			if err := e.exportIfKept(ctx, &older); err != nil {
				return Head{}, err
			}
		}
	}
	return Head{Keep: head.Keep, AllowLoss: head.AllowLoss}, e.export(ctx, last)
}

// exporter is the state of one call of [Export].
type exporter struct {
	tree *Tree
	sink Sink
	// previous is the root of the version that the sink has had last, and lease keeps its pages.
	previous hidden.Name
	lease    *Lease
}

// exportIfKept leaves a version out if it has been dropped.
func (e *exporter) exportIfKept(ctx context.Context, v *Version) error {
	kept, lease, err := OpenVersion(ctx, e.tree.store, e.tree.owner, Selector{Number: v.Number})
	if errors.Is(err, kvstore.ErrNotFound) || err == nil && !kept.sameAs(v) {
		lease.Release()
		return nil
	} else if err != nil {
		return err
	}
	err = e.export(ctx, v)
	e.lease.Release()
	e.lease = lease
	return err
}

// export walks the keys of a version beside those of the previous one, and passes on what differs.
func (e *exporter) export(ctx context.Context, v *Version) error {
	for from := ""; ; {
		old, err := e.tree.Seek(ctx, e.previous, from)
		if err != nil {
			return err
		}
		next, err := e.tree.Seek(ctx, v.Root.Name, from)
		switch {
		case err != nil:
		case old == nil && next == nil:
			e.previous = v.Root.Name
			return e.sink.EndVersion(*v)
		case next == nil || old != nil && old.Key < next.Key:
			from, err = old.Key+"\x00", e.sink.Delete(old.Key)
		case old == nil || old.Generation != next.Generation:
			from, err = next.Key+"\x00", e.sink.Put(next.Key, next.Meta, next.Size(), e.tree.NewReader(ctx, next))
		default:
			from = next.Key + "\x00"
		}
		if err != nil {
			return err
		}
	}
}

// Import is a [Sink] that stages versions. They all appear at once, in place of whatever the name had. It must be ended with
// [Import.Commit] or [Import.Abort], and is not safe for concurrent use.
type Import struct {
	ctx         context.Context
	draft       *Draft
	generations request.Generations
	// head has the versions that have ended, and changes those of the next.
	head    Head
	changes []Entry
	// batch has the short values that are yet to be stored, batchEntries their places in changes, and batchBytes their size.
	batch        []Value
	batchEntries []int
	batchBytes   int64
	ended        bool
}

// An import stores values of up to one piece in batches of about importBatch bytes.
const importBatch = 8 << 20

// BeginImport starts an import into a name. ctx bounds all of its calls.
func BeginImport(ctx context.Context, s Store, name string, allowLoss bool) (*Import, error) {
	if err := request.CheckWrite(name, new(request.WriteOptions)); err != nil {
		return nil, err
	}
	lease, err := takeLease(ctx, s, name, hidden.TransactionLease, terms{allowLoss: allowLoss})
	if err != nil {
		return nil, err
	}
	d, err := newDraft(ctx, lease, Version{}, Options{AllowLoss: allowLoss})
	if err != nil {
		return nil, err
	}
	return &Import{ctx: ctx, draft: d, generations: request.Generations{Incarnation: random.ID()}, head: Head{AllowLoss: allowLoss}}, nil
}

// Put implements [Sink].
func (im *Import) Put(key string, meta []byte, size int64, value io.Reader) (err error) {
	e := Entry{Key: key, Generation: im.generations.Next(time.Now()), Meta: slices.Clone(meta)}
	if size > im.draft.pieceSize {
		e.Layout, err = im.draft.WriteFrom(im.ctx, value)
		im.changes = append(im.changes, e)
		return err
	}
	bytes := make([]byte, size)
	if _, err := io.ReadFull(value, bytes); err != nil {
		return err
	}
	if size <= MaxInline {
		e.Inline = bytes
	} else {
		im.batch = append(im.batch, Value{Parts: [][]byte{bytes}, Memory: kvstore.MemoryHost})
		im.batchEntries, im.batchBytes = append(im.batchEntries, len(im.changes)), im.batchBytes+size
	}
	im.changes = append(im.changes, e)
	if im.batchBytes < importBatch {
		return nil
	}
	return im.storeBatch()
}

func (im *Import) storeBatch() error {
	err := im.draft.WriteValues(im.ctx, im.batch)
	for i, entry := range im.batchEntries {
		im.changes[entry].Layout = im.batch[i].Layout
	}
	im.batch, im.batchEntries, im.batchBytes = nil, nil, 0
	return err
}

// Delete implements [Sink].
func (im *Import) Delete(key string) error {
	im.changes = append(im.changes, Entry{Key: key})
	return nil
}

var errBadImport = fmt.Errorf("%w: the versions are out of order, or past a limit", parse.ErrInvalid)

// EndVersion implements [Sink].
func (im *Import) EndVersion(v Version) (err error) {
	if err := im.storeBatch(); err != nil {
		return err
	}
	for i, e := range im.changes {
		if len(e.Key) > kvstore.MaxKeySize || len(e.Meta) > kvstore.MaxMetaSize || i > 0 && e.Key <= im.changes[i-1].Key {
			return errBadImport
		}
	}
	if v.Number <= im.head.Latest().Number {
		return errBadImport
	}
	v.Root, err = im.draft.apply(im.ctx, im.head.Latest().Root, Changes{Entries: im.changes})
	im.head.Versions, im.changes = append(im.head.Versions, v), nil
	return err
}

// Commit makes the versions that have ended those of the name, if the options' condition holds. keep is [Head.Keep].
func (im *Import) Commit(keep int, options request.WriteOptions) error {
	defer im.Abort()
	im.head.Keep = keep
	// This keeps a head that no reader would accept from replacing one.
	if err := decode(encode(im.head.code), "the list of versions", new(Head).code); err != nil {
		return errBadImport
	} else if err := im.checkStored(); err != nil {
		return err
	}
	options.Lease = &im.draft.lease.name
	return im.head.write(im.ctx, im.draft.store, im.draft.owner, options)
}

// checkStored is [Upload.checkStored] for the pages and pieces of all versions.
func (im *Import) checkStored() error {
	m := marker{store: im.draft.store, owner: im.draft.owner, marks: map[hidden.Name]mark{}}
	if _, err := m.markHead(im.ctx, encode(im.head.code)); err != nil {
		return err
	}
	keys := make([]string, 0, len(m.marks))
	for name := range m.marks {
		keys = append(keys, name.Key(m.owner))
	}
	return im.draft.checkStored(im.ctx, im.draft.lease, keys)
}

// Abort ends the import, and frees whatever the name does not have then. It may be repeated.
func (im *Import) Abort() {
	if !im.ended {
		im.ended = true
		im.draft.Abort()
	}
}
