package main

// #include "rdram.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/versions"
)

// This file has the verbs for versions. Each function implements the verb of its name.

// number returns the version's number in the op's offset.
func (o *op) number() (uint64, error) {
	if o.raw.offset < 0 {
		return 0, invalid("%d is not the number of a version", o.raw.offset)
	}
	return uint64(o.raw.offset), nil
}

// transactionID returns the ID in the op's if_match.
func (o *op) transactionID() versions.ID { return versions.ID(generationOf(o.raw.if_match)) }

// setVersion stores the number of a version, and the ID of a transaction, as the op's result.
func (o *op) setVersion(number uint64, id versions.ID) {
	o.raw.result.count, o.raw.result.generation = C.uint64_t(number), cGeneration(kvstore.Generation(id))
}

// snapshot is the object of a handle from RDRAM_OPEN_VERSION. It refuses all writes.
type snapshot struct{ *versions.Snapshot }

var errReadOnly = fmt.Errorf("%w: a snapshot cannot be written; begin a transaction", kvstore.ErrDenied)

func (snapshot) PutParts(context.Context, string, [][]byte, ...kvstore.WriteOption) (kvstore.Generation, error) {
	return kvstore.Generation{}, errReadOnly
}

func (snapshot) PutBatch(_ context.Context, batch []kvstore.Write) error {
	for i := range batch {
		batch[i].Err = errReadOnly
	}
	return errReadOnly
}

func (s snapshot) DeleteBatch(ctx context.Context, batch []kvstore.Write) error {
	return s.PutBatch(ctx, batch)
}

func (snapshot) DeleteRange(context.Context, string, string) error { return errReadOnly }

func openVersion(ctx context.Context, c *client.Client, o *op) error {
	number, err := o.number()
	if err != nil {
		return err
	}
	var s *versions.Snapshot
	switch which := (versions.Selector{Number: number, Tag: string(o.data)}); {
	case which.Number != 0 && which.Tag != "", len(o.meta) > 0 && which != versions.Selector{}:
		err = invalid("a version is chosen by only one of its number, its tag and a ticket")
	case len(o.meta) > 0:
		s, err = versions.Reopen(ctx, c, o.key, o.meta)
	default:
		s, err = versions.Open(ctx, c, o.key, which)
	}
	if err != nil {
		return err
	}
	o.setVersion(s.Version().Number, s.Version().Transaction)
	o.setHandle(snapshot{s}, func() { _ = s.Close() })
	return nil
}

func ticket(_ context.Context, k keys, o *op) error {
	s, isSnapshot := k.(snapshot)
	if !isSnapshot {
		return invalid("verb %d runs on a snapshot", o.raw.verb)
	}
	o.setBytes(s.Ticket())
	return nil
}

// transaction is the object of a handle from RDRAM_BEGIN.
type transaction struct {
	*versions.Transaction
	// failed is set once a write has failed. A batch goes on after that, so its commit would make a version with a key missing.
	failed atomic.Bool
	// running is held for reading by each op until its failure has been noted, and for writing by the op that ends the transaction.
	running sync.RWMutex
}

// enter takes the lock for an op, and returns what releases it.
func (t *transaction) enter(verb C.uint32_t) (leave func()) {
	if verb == C.RDRAM_COMMIT_VERSION || verb == C.RDRAM_HAND_OVER {
		t.running.Lock()
		return t.running.Unlock
	}
	t.running.RLock()
	return t.running.RUnlock
}

var errFailedWrite = fmt.Errorf("a write of the transaction has failed, so it cannot be committed: %w", context.Canceled)

func begin(ctx context.Context, c *client.Client, o *op) (err error) {
	t := new(transaction)
	if o.has(C.RDRAM_IF_MATCH) && o.has(C.RDRAM_ALLOW_LOSS|C.RDRAM_REPLACE_VALUE) {
		return invalid("only the writer that begins a transaction gives it flags")
	} else if o.has(C.RDRAM_IF_MATCH) {
		t.Transaction, err = versions.Join(ctx, c, o.key, o.transactionID())
	} else {
		options := versions.BeginOptions{AllowLoss: o.has(C.RDRAM_ALLOW_LOSS), ReplaceValue: o.has(C.RDRAM_REPLACE_VALUE)}
		t.Transaction, err = versions.Begin(ctx, c, o.key, options)
	}
	if err != nil {
		return err
	}
	o.setVersion(t.Base(), t.ID())
	o.setHandle(t, t.Abort)
	return nil
}

// onTransaction makes a verb's function from a method of a transaction.
func onTransaction(method func(*transaction, context.Context, *op) error) func(context.Context, keys, *op) error {
	return func(ctx context.Context, k keys, o *op) error {
		t, isTransaction := k.(*transaction)
		if !isTransaction {
			return invalid("verb %d runs on a transaction", o.raw.verb)
		}
		return method(t, ctx, o)
	}
}

// noteFailures looks at ops that have run on the transaction. A condition that does not hold is an answer, and no failure.
func (t *transaction) noteFailures(ops []op) {
	for _, o := range ops {
		switch o.raw.verb {
		case C.RDRAM_PUT, C.RDRAM_DELETE, C.RDRAM_DELETE_RANGE:
			if o.err != nil && !errors.Is(o.err, kvstore.ErrConflict) {
				t.failed.Store(true)
			}
		case C.RDRAM_MERGE:
			if o.err != nil {
				t.failed.Store(true)
			}
		}
	}
}

func (t *transaction) handOver(_ context.Context, o *op) error {
	if t.failed.Load() {
		return errFailedWrite
	}
	changes, err := t.HandOver()
	if err == nil {
		o.setBytes(changes)
	}
	return err
}

func (t *transaction) merge(_ context.Context, o *op) error { return t.Merge(o.data) }

func (t *transaction) commitVersion(ctx context.Context, o *op) error {
	if t.failed.Load() {
		return errFailedWrite
	}
	options := versions.CommitOptions{Keep: int(o.raw.length), Tags: strings.Fields(string(o.data)), Meta: o.meta, FlushFirst: o.has(C.RDRAM_FLUSH_FIRST)}
	v, err := t.Commit(ctx, options)
	o.setVersion(v.Number, v.Transaction)
	return err
}

func listVersions(ctx context.Context, c *client.Client, o *op) error {
	all, err := versions.List(ctx, c, o.key)
	if err != nil {
		return err
	}
	out := make([]C.rdram_version, len(all))
	for i, v := range all {
		out[i] = C.rdram_version{
			number: C.uint64_t(v.Number), time_ns: C.int64_t(v.Time.UnixNano()), keys: C.uint64_t(v.Keys), bytes: C.uint64_t(v.Bytes),
			transaction: cGeneration(kvstore.Generation(v.Transaction)), meta_size: C.uint64_t(len(v.Meta)),
		}
		setText(bytesOf(out[i].tags[:]), strings.Join(v.Tags, " "))
		copy(bytesOf(out[i].meta[:]), v.Meta)
	}
	o.setBytes(bytesOf(out))
	return nil
}

// bytesOf returns the memory of a slice whose elements have no pointers.
func bytesOf[T any](s []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(element)))
}

func waitVersion(ctx context.Context, c *client.Client, o *op) error {
	after, err := o.number()
	if err != nil {
		return err
	}
	v, err := versions.Wait(ctx, c, o.key, after)
	o.setVersion(v.Number, v.Transaction)
	return err
}

func tag(ctx context.Context, c *client.Client, o *op) error {
	number, err := o.number()
	if err != nil {
		return err
	}
	return versions.Tag(ctx, c, o.key, versions.Selector{Number: number}, string(o.data))
}

func untag(ctx context.Context, c *client.Client, o *op) error {
	return versions.Untag(ctx, c, o.key, string(o.data))
}

func keep(ctx context.Context, c *client.Client, o *op) error {
	return versions.Keep(ctx, c, o.key, int(o.raw.length))
}

func listTransactions(ctx context.Context, c *client.Client, o *op) error {
	open, err := versions.Transactions(ctx, c, o.key)
	if err != nil {
		return err
	}
	var page kvstore.Page
	for _, t := range open {
		page.Entries = append(page.Entries, kvstore.Entry{Key: t.Name, Info: kvstore.Info{Generation: kvstore.Generation(t.ID)}})
	}
	o.setPage(page)
	return nil
}

func abort(ctx context.Context, c *client.Client, o *op) error {
	if !o.has(C.RDRAM_IF_MATCH) {
		return invalid("an abort needs the transaction's ID")
	}
	return versions.Abort(ctx, c, o.key, o.transactionID())
}
