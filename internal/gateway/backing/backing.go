// Package backing moves values between a cluster and the buckets of its backed prefixes. It runs in each node, as an ordinary client
// of that node's cluster, so a large object is striped like any other value. Package replication says what to move and when, and
// docs/design-backing.md has the whole design.
//
//	metadata.go    what an object records beside a value's bytes
//	fetch.go       from a bucket into the cluster
//	write_back.go  from the cluster into a bucket
//	list.go        the keys that buckets have
//
// Mover.mu is a leaf.
package backing

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/bucket"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/object"
)

// Mover is one node's access to the buckets. It is safe for concurrent use.
type Mover struct {
	connect func(context.Context) (*client.Client, error)
	// describing and fetching bound the requests for lookups. They are apart, so that a stat never waits for a large value.
	describing, fetching *semaphore.Weighted
	// largeBytes bounds the bytes of the large values that are being fetched, of which there may be largeLimit.
	largeBytes *semaphore.Weighted
	largeLimit int64

	// mu guards buckets, which has the open buckets by their URLs without a path, and their fields.
	mu      sync.Mutex
	buckets map[object.URL]*openBucket
}

type openBucket struct {
	bucket.Bucket
	usedAt time.Time
}

// bucketIdleTime is for how long an unused bucket is surely kept. After that it goes when another is opened, so that a node whose
// policies name ever new buckets does not keep them all. Its idle connections close by themselves.
const bucketIdleTime = 10 * time.Minute

// maxRequests is how many objects a node describes at once, and also how many it fetches.
const maxRequests = 64

// NewMover returns the mover of a node with so many bytes of memory. connect returns the node's client.
func NewMover(memory int64, connect func(context.Context) (*client.Client, error)) *Mover {
	// A value that is being fetched cannot be evicted, so those must leave most of the memory to others.
	largeLimit := memory / 4
	return &Mover{
		connect: connect, describing: semaphore.NewWeighted(maxRequests), fetching: semaphore.NewWeighted(maxRequests),
		largeBytes: semaphore.NewWeighted(largeLimit), largeLimit: largeLimit, buckets: map[object.URL]*openBucket{},
	}
}

// open returns the bucket of a URL.
func (m *Mover) open(ctx context.Context, u object.URL) (bucket.Bucket, error) {
	u.Path = ""
	b := m.reuse(u)
	if b != nil {
		return b, nil
	}
	// This may take long, and must not hold up the other buckets.
	b, err := bucket.Open(ctx, u)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.buckets, func(_ object.URL, other *openBucket) bool { return time.Since(other.usedAt) > bucketIdleTime })
	if m.buckets[u] == nil {
		m.buckets[u] = &openBucket{Bucket: b, usedAt: time.Now()}
	}
	return m.buckets[u].Bucket, nil
}

// reuse returns the bucket of a URL without a path if it is open, and otherwise nil.
func (m *Mover) reuse(u object.URL) bucket.Bucket {
	m.mu.Lock()
	defer m.mu.Unlock()
	open := m.buckets[u]
	if open == nil {
		return nil
	}
	open.usedAt = time.Now()
	return open.Bucket
}

// Probe returns an error unless the node can list a folder of a bucket.
func (m *Mover) Probe(ctx context.Context, url string) error {
	u, err := object.ParseURL(url)
	if err != nil {
		return err
	}
	// The bucket is not kept, since it may never back a prefix.
	b, err := bucket.Open(ctx, u)
	if err == nil {
		for _, err = range b.List(ctx, bucket.Query{Prefix: u.Path, Folders: true, PageSize: 1}) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("the node cannot list %s with the credentials in its environment: %w", url, err)
	}
	return nil
}

// evictTimeout bounds the eviction of one compound value, behind which the others wait.
const evictTimeout = 30 * time.Second

// EvictCompound evicts a clean value that has pieces or pages, and frees those.
func (m *Mover) EvictCompound(ctx context.Context, owner string) error {
	ctx, cancel := context.WithTimeout(ctx, evictTimeout)
	defer cancel()
	c, err := m.connect(ctx)
	if err != nil {
		return err
	}
	return compound.Evict(ctx, c.Stored(), owner)
}
