package load

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// clientStore adapts a remotedram client to [Store]. It reuses its slices from one batch to the next.
type clientStore struct {
	client *client.Client
	reads  []kvstore.Read
	writes []kvstore.Write
}

// Of returns a [Store] that calls c. Several such stores may share one client.
func Of(c *client.Client) Store { return &clientStore{client: c} }

func (s *clientStore) Put(ctx context.Context, call *Call) error {
	if len(call.Keys) == 1 {
		_, err := s.client.Put(ctx, call.Keys[0], call.Values[0])
		return err
	}
	s.writes = s.writes[:0]
	for i, key := range call.Keys {
		s.writes = append(s.writes, kvstore.Write{Key: key, Value: call.Values[i]})
	}
	return s.client.PutBatch(ctx, s.writes)
}

func (s *clientStore) Get(ctx context.Context, call *Call) error {
	if len(call.Keys) == 1 {
		n, _, err := s.client.GetInto(ctx, call.Keys[0], call.Values[0])
		call.Values[0] = call.Values[0][:n]
		return err
	}
	s.reads = s.reads[:0]
	for i, key := range call.Keys {
		s.reads = append(s.reads, kvstore.Read{Key: key, Dst: call.Values[i]})
	}
	err := s.client.GetBatch(ctx, s.reads)
	for i := range s.reads {
		call.Values[i] = s.reads[i].Value
	}
	return err
}

// Options describe one [Run].
type Options struct {
	Workload
	// Ops are the operations to measure, one after another. Workload.Op is ignored.
	Ops []string
	// Size is the length of each value.
	Size int
	// Workers is how many goroutines call at once.
	Workers int
	// WorkingSet is about how many bytes of values to cycle through. MaxKeys caps the number of keys.
	WorkingSet int64
	MaxKeys    int
}

const (
	// fillBytes is the least size of a caller's buffer, so that filling and verifying can use large batches.
	fillBytes = 128 << 10
	// Removing the keys may take cleanupTime, plus cleanupPerKey for each key.
	cleanupTime, cleanupPerKey = 10 * time.Second, 100 * time.Microsecond
)

// Run fills a set of keys, measures each of o.Ops on it, and verifies it. It returns one result for each operation.
// The keys have a random prefix under rdram-bench/, and are removed even if ctx is cancelled.
func Run(ctx context.Context, c *client.Client, o Options) (results []Result, err error) {
	prefix := "rdram-bench/" + rand.Text()[:8] + "/"
	callers := make([]Caller, o.Workers)
	for i := range callers {
		buffer, err := c.Alloc(max(o.Size*o.Batch, fillBytes))
		if err != nil {
			return nil, err
		}
		defer buffer.Free()
		callers[i] = Caller{Of(c), buffer.Bytes()}
	}
	set := NewSet(prefix, min(max(int(o.WorkingSet)/max(o.Size, 1), 1), o.MaxKeys), o.Size)
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTime+time.Duration(set.count)*cleanupPerKey)
		defer cancel()
		err = errors.Join(err, c.DeleteRange(ctx, prefix, kvstore.PrefixEnd(prefix)))
	}()
	if err := set.Fill(ctx, callers[0]); err != nil {
		return nil, err
	}
	for _, op := range o.Ops {
		o.Op = op
		result, err := set.Measure(ctx, callers, o.Workload)
		if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	return results, set.Verify(ctx, callers[0])
}
