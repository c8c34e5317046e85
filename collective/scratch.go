package collective

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/kvstore"
)

// scratch writes and renews the keys that belong to one rank. The keys are pinned, so that no cache evicts them. They
// also have a TTL, which the rank renews while it lives, so the keys of a crashed rank vanish by themselves.
//
// A key's meta is the rank's owner ID followed by a label, which the caller chooses. The owner ID reveals a second
// process that uses the same rank. The label lets put recognize its own write when the outcome was unknown.
type scratch struct {
	client *client.Client
	// owner is a random ID of ownerBytes bytes.
	owner string
	// liveness changes only during the join, while nothing else uses the scratch.
	liveness time.Duration
	// Until joined is set, a key that has vanished is written again. From then on, its loss is reported to onLoss.
	joined atomic.Bool
	onLoss func(error)

	mu sync.Mutex
	// keys has the keys that are being renewed.
	keys map[string]*scratchKey
}

// scratchKey is what the rank knows of one of its keys.
type scratchKey struct {
	// writeLock is held during a put or a renewal, and guards the fields below. It is a semaphore of size one, so
	// that a waiter can give up when its context ends.
	writeLock *semaphore.Weighted
	// generation is the key's last known generation, which the next write must match. Zero means that the key is absent.
	generation kvstore.Generation
	// written is when the last successful write began, or zero if there was none.
	written time.Time
	ttl     time.Duration
	// value and meta are what a lost key is written again with. They are recorded only during the join.
	value, meta []byte
}

const ownerBytes = 16

func newScratch(c *client.Client, liveness time.Duration, onLoss func(error)) *scratch {
	return &scratch{client: c, owner: rand.Text()[:ownerBytes], liveness: liveness, onLoss: onLoss, keys: map[string]*scratchKey{}}
}

// ownerOf and labelOf return the two parts of a key's meta.
func ownerOf(info kvstore.Info) string { return string(info.Meta[:min(len(info.Meta), ownerBytes)]) }
func labelOf(info kvstore.Info) []byte { return info.Meta[min(len(info.Meta), ownerBytes):] }

var errRankTaken = errors.New("another process has joined the group with this rank")

// maxPutAttempts bounds the writes of one put. There is no pause between them, because the client has already waited
// for a failover before it reports an unknown outcome.
const maxPutAttempts = 16

// put writes a key, and has it renewed from then on. The first put of a key takes it over from any other owner. A later
// put returns errRankTaken if another process has done the same. Each new value of a key needs a different label.
//
// Every write is conditional, so an attempt that arrives late changes nothing. After a conflict or an unknown outcome,
// put looks at the key: if the meta is its own, the write was applied, and otherwise it is safe to write again.
func (s *scratch) put(ctx context.Context, key string, value, label []byte, ttl time.Duration) error {
	s.mu.Lock()
	if s.keys[key] == nil {
		s.keys[key] = &scratchKey{writeLock: semaphore.NewWeighted(1)}
	}
	k := s.keys[key]
	s.mu.Unlock()
	if err := k.writeLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer k.writeLock.Release(1)
	meta := append([]byte(s.owner), label...)
	k.ttl = ttl
	if !s.joined.Load() {
		k.value, k.meta = value, meta
	}
	for range maxPutAttempts {
		if err := s.writeLocked(ctx, key, k, value, meta); !errors.Is(err, kvstore.ErrConflict) && !errors.Is(err, kvstore.ErrOutcomeUnknown) {
			return err
		}
		info, err := s.client.Stat(ctx, key)
		k.generation = info.Generation
		switch {
		case errors.Is(err, kvstore.ErrNotFound): // the next attempt creates it
		case err != nil:
			return err
		case bytes.Equal(info.Meta, meta):
			// The write was applied at an unknown time. Backdate it, so that the key is renewed early.
			k.written = time.Now().Add(-s.liveness / 4)
			return nil
		case !k.written.IsZero() && ownerOf(info) != s.owner:
			k.generation = kvstore.Generation{}
			return errRankTaken
		}
	}
	return fmt.Errorf("%w: %d tries to write %q have failed", kvstore.ErrUnavailable, maxPutAttempts, key)
}

// writeLocked makes one write, on condition that the key still has k.generation. It needs k.writeLock.
func (s *scratch) writeLocked(ctx context.Context, key string, k *scratchKey, value, meta []byte) error {
	condition := kvstore.IfGeneration(k.generation)
	if k.generation == (kvstore.Generation{}) {
		condition = kvstore.IfAbsent()
	}
	began := time.Now()
	generation, err := s.client.Put(ctx, key, value, condition, kvstore.Meta(meta), kvstore.TTL(k.ttl), kvstore.Pinned(), kvstore.SrcMemory(kvstore.MemoryHost))
	if err == nil {
		k.generation, k.written = generation, began
	}
	return err
}

// forget stops renewing a key, so that it expires.
func (s *scratch) forget(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.keys, key)
}

// remove deletes a key, unless another process has taken it over. The renewal must have been stopped.
func (s *scratch) remove(ctx context.Context, key string) {
	if info, err := s.client.Stat(ctx, key); err == nil && ownerOf(info) == s.owner {
		_ = s.client.Delete(ctx, key, kvstore.IfGeneration(info.Generation)) // if this fails, the key expires
	}
}

// keepAlive looks at every key once per tick, until ctx ends. Each key is renewed in a goroutine of its own, so that a
// key whose node is failing over does not delay the others. A key that is being written is skipped.
func (s *scratch) keepAlive(ctx context.Context, tick time.Duration) {
	var renewing sync.WaitGroup
	defer renewing.Wait()
	for retry.Sleep(ctx, tick) == nil {
		s.mu.Lock()
		keys := maps.Clone(s.keys)
		s.mu.Unlock()
		for key, k := range keys {
			if locked := k.writeLock.TryAcquire(1); locked {
				renewing.Go(func() {
					defer k.writeLock.Release(1)
					s.renewLocked(ctx, key, k)
				})
			}
		}
	}
}

// renewLocked restarts a key's TTL once a fifth of it has passed, by reading the key and writing it back. If that fails,
// the next tick tries again. It needs k.writeLock.
func (s *scratch) renewLocked(ctx context.Context, key string, k *scratchKey) {
	if k.written.IsZero() || time.Since(k.written) < k.ttl/5 {
		return
	}
	value, info, err := s.client.Get(ctx, key)
	switch gone := errors.Is(err, kvstore.ErrNotFound); {
	case err == nil && ownerOf(info) == s.owner:
		k.generation = info.Generation
		_ = s.writeLocked(ctx, key, k, value, info.Meta)
	case gone && !s.joined.Load():
		k.generation = kvstore.Generation{}
		_ = s.writeLocked(ctx, key, k, k.value, k.meta)
	case gone:
		s.onLoss(fmt.Errorf("this rank's key %.200q has expired, or was lost or deleted", key))
	}
}
