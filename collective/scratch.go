package collective

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/parallel"
	"github.com/remotedram/remotedram/kvstore"
)

// scratch is the keys that one rank writes. They are pinned, so that no cache evicts them, and have a TTL,
// which the rank renews while it lives. A key's meta is its owner, and then a label.
type scratch struct {
	store    *client.Client
	owner    string
	liveness time.Duration

	mu   sync.Mutex
	keys map[string]*ownKey
}

type ownKey struct {
	// turn is held during a write.
	turn       chan struct{}
	generation kvstore.Generation
	written    time.Time
	ttl        time.Duration
}

const ownerBytes = 16

func newScratch(store *client.Client, liveness time.Duration) *scratch {
	return &scratch{store: store, owner: rand.Text()[:ownerBytes], liveness: liveness, keys: map[string]*ownKey{}}
}

func ownerOf(info kvstore.Info) string { return string(info.Meta[:min(len(info.Meta), ownerBytes)]) }
func labelOf(info kvstore.Info) []byte { return info.Meta[min(len(info.Meta), ownerBytes):] }

var errTaken = errors.New("another process has joined the group with this rank")

// maxTries bounds those of one put. Each of them has waited for a failover.
const maxTries = 16

// put takes a key over at its first use, and later returns errTaken if another has done the same. Each value
// needs a label of its own. All writes are conditional, so that one that arrives late changes nothing.
func (s *scratch) put(ctx context.Context, key string, value, label []byte, ttl time.Duration) error {
	s.mu.Lock()
	if s.keys[key] == nil {
		s.keys[key] = &ownKey{turn: make(chan struct{}, 1)}
	}
	k := s.keys[key]
	s.mu.Unlock()
	select {
	case k.turn <- struct{}{}:
		defer func() { <-k.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	meta, first := append([]byte(s.owner), label...), k.written.IsZero()
	k.ttl = ttl
	for range maxTries {
		if err := s.write(ctx, key, k, value, meta); !errors.Is(err, kvstore.ErrConflict) && !errors.Is(err, kvstore.ErrOutcomeUnknown) {
			return err
		}
		info, err := s.store.Stat(ctx, key)
		switch k.generation = info.Generation; {
		case errors.Is(err, kvstore.ErrNotFound):
		case err != nil:
			return err
		case bytes.Equal(info.Meta, meta):
			k.written = time.Now().Add(-s.liveness / 4)
			return nil
		case !first && ownerOf(info) != s.owner:
			k.generation = kvstore.Generation{}
			return errTaken
		}
	}
	return fmt.Errorf("%w: %d tries to write %q have failed", kvstore.ErrUnavailable, maxTries, key)
}

func (s *scratch) write(ctx context.Context, key string, k *ownKey, value, meta []byte) error {
	condition, began := kvstore.IfGeneration(k.generation), time.Now()
	if k.generation == (kvstore.Generation{}) {
		condition = kvstore.IfAbsent()
	}
	generation, err := s.store.Put(ctx, key, value, condition, kvstore.Meta(meta), kvstore.TTL(k.ttl), kvstore.Pinned(), kvstore.SrcMemory(kvstore.MemoryHost))
	if err == nil {
		k.generation, k.written = generation, began
	}
	return err
}

// forget lets a key expire.
func (s *scratch) forget(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.keys, key)
}

// remove deletes a key unless another has taken it, once nothing renews it.
func (s *scratch) remove(ctx context.Context, key string) {
	if info, err := s.store.Stat(ctx, key); err == nil && ownerOf(info) == s.owner {
		_ = s.store.Delete(ctx, key, kvstore.IfGeneration(info.Generation)) // or else it expires
	}
}

// keepAlive renews each key once a fifth of its time has passed, until ctx ends. One that is stuck holds up no other.
func (s *scratch) keepAlive(ctx context.Context, tick time.Duration) {
	var renewing sync.WaitGroup
	defer renewing.Wait()
	for {
		select {
		case <-time.After(tick):
		case <-ctx.Done():
			return
		}
		s.mu.Lock()
		keys := maps.Clone(s.keys)
		s.mu.Unlock()
		for key, k := range keys {
			select {
			case k.turn <- struct{}{}:
				renewing.Go(func() {
					defer func() { <-k.turn }()
					s.renew(ctx, key, k)
				})
			default:
			}
		}
	}
}

// renew leaves a failure to the next tick.
func (s *scratch) renew(ctx context.Context, key string, k *ownKey) {
	if k.written.IsZero() || time.Since(k.written) < k.ttl/5 {
		return
	} else if value, info, err := s.store.Get(ctx, key); err == nil && ownerOf(info) == s.owner {
		k.generation = info.Generation
		_ = s.write(ctx, key, k, value, info.Meta)
	}
}

// awaitAll waits until ready has accepted every key but one's own. It returns the others if ctx ends first,
// or ended does. ready is called concurrently, for different keys.
func awaitAll(ctx, ended context.Context, store *client.Client, keys []string, own int, ready func(int, kvstore.Info) bool) (missing []int, err error) {
	batch := make([]kvstore.Read, 0, len(keys))
	for i, key := range keys {
		if i != own {
			batch, missing = append(batch, kvstore.Read{Key: key}), append(missing, i)
		}
	}
	_ = store.StatBatch(ctx, batch) // each has its own error
	var seen []kvstore.Generation
	for i, read := range batch {
		if read.Err != nil && !errors.Is(read.Err, kvstore.ErrNotFound) {
			return nil, read.Err
		} else if read.Err != nil || !ready(missing[i], read.Info) {
			missing[len(seen)], seen = missing[i], append(seen, read.Info.Generation)
		}
	}
	if missing = missing[:len(seen)]; len(missing) == 0 {
		return nil, nil
	}
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(ended, func() { stop(nil) })()
	parallel.Each(len(missing), func(i int) {
		for generation := seen[i]; ; {
			info, err := store.Wait(waiting, keys[missing[i]], generation)
			if generation = info.Generation; err == nil && ready(missing[i], info) {
				missing[i] = -1
				return
			} else if err != nil && !errors.Is(err, kvstore.ErrNotFound) {
				stop(err)
				return
			}
		}
	})
	if waiting.Err() != nil && ctx.Err() == nil && ended.Err() == nil {
		return nil, context.Cause(waiting)
	}
	return slices.DeleteFunc(missing, func(rank int) bool { return rank < 0 }), nil
}
