package collective

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/remotedram/remotedram/client"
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
	// lost is told of a key that has vanished. Until it is set, such a key is written again.
	lost func(error)
}

type ownKey struct {
	// turn is held during a write.
	turn       chan struct{}
	generation kvstore.Generation
	written    time.Time
	ttl        time.Duration
	// These two are kept only while a lost key would be written again.
	value, meta []byte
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
	k, restores := s.keys[key], s.lost == nil
	s.mu.Unlock()
	select {
	case k.turn <- struct{}{}:
		defer func() { <-k.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	meta, first := append([]byte(s.owner), label...), k.written.IsZero()
	if k.ttl = ttl; restores {
		k.value, k.meta = value, meta
	}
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

func (s *scratch) onLoss(lost func(error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lost = lost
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
	}
	value, info, err := s.store.Get(ctx, key)
	s.mu.Lock()
	lost := s.lost
	s.mu.Unlock()
	switch gone := errors.Is(err, kvstore.ErrNotFound); {
	case err == nil && ownerOf(info) == s.owner:
		k.generation = info.Generation
		_ = s.write(ctx, key, k, value, info.Meta)
	case gone && lost == nil:
		k.generation = kvstore.Generation{}
		_ = s.write(ctx, key, k, k.value, k.meta)
	case gone:
		lost(fmt.Errorf("this rank's key %.200q has expired, or was lost or deleted", key))
	}
}
