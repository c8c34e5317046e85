package load

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

type clientStore struct {
	client *client.Client
	reads  []kvstore.Read
	writes []kvstore.Write
}

// Of returns a client as a store.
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

// Plan is a whole run against a cluster.
type Plan struct {
	// Each of Ops takes the place of the workload's.
	Workload
	Ops  []string
	Size int
	// Workers is how many goroutines call at once.
	Workers int
	// WorkingSet is about how many bytes of values to cycle through, in at most MaxKeys.
	WorkingSet int64
	MaxKeys    int
}

const (
	// fillBytes is room for the batches that fill and verify a set.
	fillBytes = 128 << 10
	// Removing the keys may take cleanupTime, and cleanupPerKey for each.
	cleanupTime, cleanupPerKey = 10 * time.Second, 100 * time.Microsecond
)

// Run returns a result for each of the plan's ops. It uses keys of its own, which it removes.
func Run(ctx context.Context, c *client.Client, p Plan) (results []Result, err error) {
	prefix := "rdram-bench/" + rand.Text()[:8] + "/"
	callers := make([]Caller, p.Workers)
	for i := range callers {
		buffer, err := c.Alloc(max(p.Size*p.Batch, fillBytes))
		if err != nil {
			return nil, err
		}
		defer buffer.Free()
		callers[i] = Caller{Of(c), buffer.Bytes()}
	}
	set := NewSet(prefix, min(max(int(p.WorkingSet)/max(p.Size, 1), 1), p.MaxKeys), p.Size)
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTime+time.Duration(set.count)*cleanupPerKey)
		defer cancel()
		err = errors.Join(err, c.DeleteRange(ctx, prefix, kvstore.PrefixEnd(prefix)))
	}()
	if err := set.Fill(ctx, callers[0]); err != nil {
		return nil, err
	}
	for _, p.Op = range p.Ops {
		result, err := set.Measure(ctx, callers, p.Workload)
		if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	return results, set.Verify(ctx, callers[0])
}
