package device

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// Each transfer has a pair of host buffers, and moves its bytes in batches of at most one buffer each.
const (
	maxTransfers  = 8
	batchBytes    = 2 << 20
	batchSegments = 1024
)

// MaxTransfersPerNode is the most staged transfers that may be under way to one node. With this limit, transfers that wait for
// a frozen node cannot take all the buffers.
const MaxTransfersPerNode = maxTransfers / 2

// Staging is the process's pool of host buffers for moving device memory. The buffers are never unmapped, because some
// drivers never unpin them, and a pin that outlived its pages would make later copies use the wrong pages.
type Staging struct {
	// Bytes spans all the buffers, so that they can be registered with a NIC at once.
	Bytes []byte
	// free has the pairs of buffers that no transfer is using.
	free chan []byte
	// pinOnce has a *sync.Once for each Driver, so that each is asked only once to pin Bytes.
	pinOnce sync.Map
}

// SharedStaging returns the process's one [Staging]. The first call maps its buffers.
var SharedStaging = sync.OnceValues(func() (*Staging, error) {
	mapping, err := memory.Anonymous(maxTransfers * 2 * batchBytes)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnusable, err)
	}
	// If a forked child shared these pages, the parent's next write could move it to new ones, away from those pinned.
	_ = unix.Madvise(mapping.Bytes, unix.MADV_DONTFORK)
	s := &Staging{Bytes: mapping.Bytes, free: make(chan []byte, maxTransfers)}
	for i := range maxTransfers {
		s.free <- s.Bytes[i*2*batchBytes:][:2*batchBytes]
	}
	return s, nil
})

// Segment is one part of a batch. Host is the staging memory for buffers[Index].Bytes[Offset:][:len(Host)], where
// buffers is the argument of [Staging.Move].
type Segment struct {
	Index, Offset int
	Host          []byte
}

// Move fills the device buffers if toDevice is set, and reads them out otherwise. It waits for a free pair of staging
// buffers first. Once Move returns, nothing touches the device buffers.
//
// Each batch passes through two stages. Move itself copies between the device and the staging memory. transfer, which
// runs on another goroutine, moves the segments between the staging memory and their source or destination, usually a
// node. The two stages overlap: while one batch is in its second stage, the next is in its first, in the other buffer
// of the pair.
func (s *Staging) Move(ctx context.Context, buffers []Buffer, toDevice bool, transfer func([]Segment) error) error {
	var pair []byte
	select {
	case pair = <-s.free:
		defer func() { s.free <- pair }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if len(buffers) > 0 {
		s.pin(buffers[0].Device.Driver)
	}
	rest := cursor{buffers: buffers}
	for previous, turn := []Segment(nil), 0; ; turn++ {
		current := rest.nextBatch(pair[turn%2*batchBytes:][:batchBytes])
		if len(current)+len(previous) == 0 {
			return nil
		} else if err := ctx.Err(); err != nil {
			return err
		}
		copying, transferring := current, previous
		if toDevice {
			copying, transferring = previous, current
		}
		var transferred sync.WaitGroup
		var transferErr error
		if len(transferring) > 0 {
			transferred.Go(func() { transferErr = transfer(transferring) })
		}
		copyErr := copySegments(buffers, copying, toDevice)
		transferred.Wait()
		if err := cmp.Or(copyErr, transferErr); err != nil {
			return err
		}
		previous = current
	}
}

// pin has a driver pin the buffers for good, the first time that it uses them. A refusal only makes copies slower.
func (s *Staging) pin(driver Driver) {
	once, _ := s.pinOnce.LoadOrStore(driver, new(sync.Once))
	once.(*sync.Once).Do(func() { _, _ = driver.Pin(s.Bytes) })
}

// copySegments copies one batch between the devices and the staging memory.
func copySegments(buffers []Buffer, segments []Segment, toDevice bool) error {
	for _, segment := range segments {
		b := buffers[segment.Index]
		if err := b.Device.copyDirectly(b.Bytes[segment.Offset:][:len(segment.Host)], segment.Host, toDevice); err != nil {
			return err
		}
	}
	return nil
}

// cursor is a position in a list of buffers.
type cursor struct {
	buffers       []Buffer
	index, offset int
}

// nextBatch assigns the next bytes of the buffers to consecutive parts of host. It returns no segments at the end.
func (c *cursor) nextBatch(host []byte) (segments []Segment) {
	for c.index < len(c.buffers) && len(host) > 0 && len(segments) < batchSegments {
		n := min(len(host), len(c.buffers[c.index].Bytes)-c.offset)
		if n == 0 {
			c.index, c.offset = c.index+1, 0
			continue
		}
		segments = append(segments, Segment{c.index, c.offset, host[:n]})
		host = host[n:]
		c.offset += n
	}
	return segments
}
