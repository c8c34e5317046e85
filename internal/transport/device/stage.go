package device

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// A lane has two rounds, so that the device copies one while the other travels.
const (
	lanes         = 8
	roundBytes    = 2 << 20
	roundSegments = 1024
)

// LanesPerNode keeps transfers that wait for one frozen node from holding up all others.
const LanesPerNode = lanes / 2

// Staging is the host buffers of a process. They are never unmapped: a driver can unpin them only on the
// thread that pinned them, and a pin that outlived its pages would have copies go astray.
type Staging struct {
	Bytes []byte
	free  chan []byte
}

// SharedStaging maps the buffers at its first call.
var SharedStaging = sync.OnceValues(func() (*Staging, error) {
	mapping, err := memory.Anonymous(lanes * 2 * roundBytes)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnusable, err)
	}
	s := &Staging{Bytes: mapping.Bytes, free: make(chan []byte, lanes)}
	for i := range lanes {
		s.free <- s.Bytes[i*2*roundBytes:][:2*roundBytes]
	}
	return s, nil
})

// Segment is the place on the host of buffers[Index].Bytes[Offset:][:len(Host)].
type Segment struct {
	Index, Offset int
	Host          []byte
}

// Move fills the buffers through the host, or empties them. transfer does the other half for one round,
// on another goroutine. Once Move returns, nothing touches the buffers.
func (s *Staging) Move(ctx context.Context, buffers []Buffer, toDevice bool, transfer func([]Segment) error) error {
	var lane []byte
	select {
	case lane = <-s.free:
		defer func() { s.free <- lane }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if len(buffers) > 0 {
		buffers[0].Device.Driver.Pin(s.Bytes)
	}
	rest := cutter{buffers: buffers}
	for previous, turn := []Segment(nil), 0; ; turn++ {
		this := rest.next(lane[turn%2*roundBytes:][:roundBytes])
		if len(this)+len(previous) == 0 {
			return nil
		} else if err := ctx.Err(); err != nil {
			return err
		}
		copying, travelling := this, previous
		if toDevice {
			copying, travelling = previous, this
		}
		var transferred sync.WaitGroup
		var transferErr error
		if len(travelling) > 0 {
			transferred.Go(func() { transferErr = transfer(travelling) })
		}
		copyErr := copySegments(buffers, copying, toDevice)
		if transferred.Wait(); copyErr != nil || transferErr != nil {
			return cmp.Or(copyErr, transferErr)
		}
		previous = this
	}
}

func copySegments(buffers []Buffer, segments []Segment, toDevice bool) error {
	for _, segment := range segments {
		b := buffers[segment.Index]
		if err := b.Device.copy(b.Bytes[segment.Offset:][:len(segment.Host)], segment.Host, toDevice); err != nil {
			return err
		}
	}
	return nil
}

// cutter is what remains of a list of buffers.
type cutter struct {
	buffers       []Buffer
	index, offset int
}

func (c *cutter) next(room []byte) (segments []Segment) {
	for c.index < len(c.buffers) && len(room) > 0 && len(segments) < roundSegments {
		n := min(len(room), len(c.buffers[c.index].Bytes)-c.offset)
		if n == 0 {
			c.index, c.offset = c.index+1, 0
			continue
		}
		segments, room = append(segments, Segment{c.index, c.offset, room[:n]}), room[n:]
		c.offset += n
	}
	return segments
}
