// Package buckets gives tests buckets on loopback, behind a proxy that counts requests and injects faults.
//
// [S3] makes a bucket on SeaweedFS, a real S3 server, and [GCS] makes one on a mock of Google Cloud Storage. A test process has one
// server of each kind, which starts with its first bucket and ends with the process. The first bucket also sets the process's
// environment, so bucket.Open and every child that is started later reach the proxy. Tests may run in parallel.
//
// SeaweedFS keeps objects in a tree of folders. So "a" and "a/b" cannot both be objects, no part of a name may be longer than 255
// bytes, and a listing may show a folder for a while after its last object is gone.
package buckets

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/object"
	"github.com/remotedram/remotedram/internal/testutil/check"
	"github.com/remotedram/remotedram/internal/testutil/nocloud"
)

// Bucket is a test's own bucket. Its methods that read and write objects go around the proxy, and fail the test on an error.
type Bucket struct {
	Name string
	// Traffic controls and counts what the proxy does with this bucket's requests.
	*Traffic

	t      testing.TB
	server *server
}

// Stored is an object as the server has it.
type Stored struct {
	Data     []byte
	Metadata map[string]string
	// Encoding is the Content-Encoding.
	Encoding string
}

// backend is direct access to a server.
type backend interface {
	create(bucket string) error
	put(bucket, name string, stored Stored) error
	// get returns nil for a missing object.
	get(bucket, name string) (*Stored, error)
	remove(bucket, name string) error
	names(bucket string) ([]string, error)
	unfinishedUploads(bucket string) (int, error)
}

// server is one kind of server, with its proxy.
type server struct {
	backend
	scheme string
	// address is the server's own URL, and env has the variables that lead to its proxy.
	address string
	proxy   *proxy
	env     []string
}

var (
	s3Server  = sync.OnceValues(startSeaweed)
	gcsServer = sync.OnceValue(startMock)
	buckets   atomic.Int64
)

// S3 returns an empty bucket on SeaweedFS. RDRAM_TEST_WEED names that program. Without it the test is skipped, or fails in CI.
func S3(t testing.TB) *Bucket {
	t.Helper()
	return seaweedFor(t).newBucket(t, "")
}

// PublicS3 is [S3] for a bucket that anyone may read and list.
func PublicS3(t testing.TB) *Bucket {
	t.Helper()
	return seaweedFor(t).newBucket(t, publicPrefix)
}

func seaweedFor(t testing.TB) *server {
	t.Helper()
	Program(t, "weed")
	s, err := s3Server()
	check.Must(t, err)
	return s
}

// GCS returns an empty bucket on the mock of Google Cloud Storage.
func GCS(t testing.TB) *Bucket {
	t.Helper()
	return gcsServer().newBucket(t, "")
}

// Each runs test as a subtest with a bucket of each kind.
func Each(t *testing.T, test func(*testing.T, *Bucket)) {
	t.Run(object.SchemeS3, func(t *testing.T) { test(t, S3(t)) })
	t.Run(object.SchemeGCS, func(t *testing.T) { test(t, GCS(t)) })
}

// NamedGCS is [GCS] for a test whose stored sample names the bucket. It empties any earlier bucket of that name.
func NamedGCS(t testing.TB, name string) *Bucket {
	t.Helper()
	return gcsServer().newNamedBucket(t, name)
}

func (s *server) newBucket(t testing.TB, prefix string) *Bucket {
	t.Helper()
	return s.newNamedBucket(t, fmt.Sprintf("%sbucket-%d", prefix, buckets.Add(1)))
}

func (s *server) newNamedBucket(t testing.TB, name string) *Bucket {
	t.Helper()
	b := &Bucket{Name: name, Traffic: new(Traffic), t: t, server: s}
	check.Must(t, s.create(b.Name))
	s.proxy.traffic.Store(b.Name, b.Traffic)
	// A hook may use the test, which it must not after the test's end.
	t.Cleanup(func() { b.SetHook(nil) })
	return b
}

// URL returns the URL of an object or a folder in the bucket. Its String method gives what a user types.
func (b *Bucket) URL(path string) object.URL {
	return object.URL{Scheme: b.server.scheme, Bucket: b.Name, Path: path}
}

// Env returns the variables for a child process that does not inherit the environment.
func (b *Bucket) Env() []string { return slices.Concat(nocloud.Env, b.server.env) }

// ProxyAddress returns the HOST:PORT that the environment leads to.
func (b *Bucket) ProxyAddress() string { return b.server.proxy.Listener.Addr().String() }

// HangUp closes all connections to the proxy, as a server does with those that have been idle for a while.
func (b *Bucket) HangUp() { b.server.proxy.CloseClientConnections() }

// DirectEndpoint returns the URL of the server itself, for a benchmark that should not pay for the proxy.
func (b *Bucket) DirectEndpoint() string { return b.server.address }

// Put stores an object.
func (b *Bucket) Put(name string, data []byte) {
	b.t.Helper()
	b.Store(name, Stored{Data: data})
}

// Store is Put with metadata and an encoding.
func (b *Bucket) Store(name string, stored Stored) {
	b.t.Helper()
	check.Must(b.t, b.server.put(b.Name, name, stored))
}

// Get returns an object, or nil if there is none.
func (b *Bucket) Get(name string) *Stored {
	b.t.Helper()
	stored, err := b.server.get(b.Name, name)
	check.Must(b.t, err)
	return stored
}

// Delete removes an object.
func (b *Bucket) Delete(name string) {
	b.t.Helper()
	check.Must(b.t, b.server.remove(b.Name, name))
}

// Names returns the sorted names of all objects.
func (b *Bucket) Names() []string {
	b.t.Helper()
	names, err := b.server.names(b.Name)
	check.Must(b.t, err)
	slices.Sort(names)
	return names
}

// UnfinishedUploads returns how many uploads in parts have been begun, and neither completed nor aborted.
func (b *Bucket) UnfinishedUploads() int {
	b.t.Helper()
	count, err := b.server.unfinishedUploads(b.Name)
	check.Must(b.t, err)
	return count
}
