package upgrade

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// sizes has values that travel in a frame, that are uploaded, and that are relayed to the backup.
var sizes = []int{100, 100, 5_000, 100, 100_000, 100, 100, 1<<20 + 5_000}

// load keeps a cluster busy, and fails its test if any call fails or any read misses the latest write.
type load struct {
	t       *testing.T
	running context.Context
	stop    context.CancelFunc
	workers errgroup.Group
}

func newLoad(t *testing.T) *load {
	l := &load{t: t}
	l.running, l.stop = context.WithCancel(t.Context())
	t.Cleanup(func() {
		l.stop()
		_ = l.workers.Wait() // finish reports the error.
	})
	return l
}

// keys is the part of a store that a worker uses.
type keys interface {
	put(key string, value []byte) error
	get(key string) ([]byte, error)
}

// add starts a worker. It cycles through keys of its own, and reads each just before it writes it again and once more at the end.
func (l *load) add(name string, store keys, count int) {
	latest := make([]uint64, count)
	check := func(i int) error {
		value, err := store.get(fmt.Sprint(name, i))
		if got := pattern.Identify(value); err != nil || got != latest[i] {
			return fmt.Errorf("%s%d has write %d, want %d: %w", name, i, got, latest[i], err)
		}
		return nil
	}
	l.workers.Go(func() error {
		for n := 0; n < 2*count || l.running.Err() == nil; n++ {
			i, id := n%count, uint64(n+2)
			if latest[i] != 0 {
				if err := check(i); err != nil {
					return err
				}
			}
			if err := store.put(fmt.Sprint(name, i), pattern.New(id, sizes[i%len(sizes)])); err != nil {
				return fmt.Errorf("put %s%d: %w", name, i, err)
			}
			latest[i] = id
			time.Sleep(2 * time.Millisecond) // so that the nodes get their share of two cores
		}
		for i := range latest {
			if err := check(i); err != nil {
				return err
			}
		}
		return nil
	})
}

// finish ends the load, and fails the test if any worker has failed.
func (l *load) finish() {
	l.t.Helper()
	l.stop()
	testutil.Must(l.t, l.workers.Wait())
}

// library is a client of this release, whose sessions last as long as their nodes.
type library struct{ *client.Client }

func (c library) put(key string, value []byte) error {
	_, err := c.Put(context.Background(), key, value)
	return err
}

func (c library) get(key string) ([]byte, error) {
	value, _, err := c.Get(context.Background(), key)
	return value, err
}

// command is the rdram of some release. It opens new sessions for each call, in the version that is active then.
type command struct{ program, addresses string }

func (c command) run(input []byte, args ...string) ([]byte, error) {
	process := exec.Command(c.program, append(args, "--addr", c.addresses)...)
	var complaint bytes.Buffer
	process.Stdin, process.Stderr = bytes.NewReader(input), &complaint
	output, err := process.Output()
	if err != nil {
		return output, fmt.Errorf("rdram %v: %w: %s", args, err, &complaint)
	}
	return output, nil
}

func (c command) put(key string, value []byte) error {
	_, err := c.run(value, "put", key)
	return err
}

func (c command) get(key string) ([]byte, error) { return c.run(nil, "get", key) }

// fill stores keys that nothing writes again. The function that it returns checks their values and generations.
func fill(t *testing.T, c *client.Client) (wantKept func()) {
	written := make([]kvstore.Write, 500)
	for i := range written {
		written[i] = kvstore.Write{Key: fmt.Sprint("kept", i), Value: pattern.New(uint64(i+2), 1000)}
	}
	testutil.Must(t, c.PutBatch(t.Context(), written))
	return func() {
		t.Helper()
		for _, w := range written {
			value, info, err := c.Get(t.Context(), w.Key)
			if !bytes.Equal(value, w.Value) || info.Generation != w.Generation {
				t.Fatalf("%s has changed: %+v, %v", w.Key, info, err)
			}
		}
	}
}
