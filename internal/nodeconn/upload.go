package nodeconn

import (
	"cmp"
	"context"
	"math"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

// A value that is longer than [Session.Inline] does not travel in its request. It takes three steps instead:
//
//  1. The caller has the node reserve memory for the value, under a handle.
//  2. It transfers the bytes to that memory, one-sided if the path allows that.
//  3. It sends a request that names the handle: a client commits the value, and a primary replicates it.
//
// [Session.Upload] takes the first two steps, for clients and primaries alike. Nobody can read the value before the
// third. A caller that never takes that step must release the handle, or end the session.

// Upload is one large value on its way to a node.
type Upload struct {
	// Reserve is the request of the first step, whose Handle the session sets.
	request.Reserve
	// Parts are the value's bytes, in order. Devices has the device of each part.
	Parts   [][]byte
	Devices Devices
	// Buffer is set if the node has made the reservation, or may have.
	Buffer RemoteBuffer
}

// Upload reserves memory for values and fills it. The values share their round trips.
//
// It calls refused for each value that the node gives no memory. If that returns true, the later values are neither
// reported nor filled, though they may have buffers. After an error, any buffer may be incomplete.
func (s *Session) Upload(ctx context.Context, uploads []Upload, refused func(i int, err error) (stop bool)) error {
	if len(uploads) == 0 {
		return nil
	}
	requests := make([]request.Request, len(uploads))
	for i := range uploads {
		uploads[i].Handle = s.NewHandle()
		requests[i] = &uploads[i].Reserve
	}
	var extents []Extent
	var relayed []*Upload
	var stopped bool
	answered, sent, err := s.Call(ctx, requests, func(i int, reply request.Reply) error {
		if reply.Err != nil {
			stopped = stopped || refused(i, reply.Err)
			return nil
		}
		u := &uploads[i]
		u.Buffer = RemoteBuffer{Handle: u.Handle, Addr: reply.Addr}
		if stopped {
			return nil
		}
		if reply.Relayed && s.Mapped() != nil {
			relayed = append(relayed, u)
		} else {
			extents = u.appendExtents(extents)
		}
		return nil
	})
	for i := answered; i < sent; i++ {
		uploads[i].Buffer.Handle = uploads[i].Handle
	}
	if err == nil && len(relayed) > 0 {
		err = s.writeRelayed(ctx, relayed)
	}
	if err != nil {
		return err
	}
	return s.Transfer(ctx, ToNode, extents)
}

// appendExtents appends the value's parts, which lie back to back in its buffer.
func (u *Upload) appendExtents(extents []Extent) []Extent {
	var offset uint64
	for n, part := range u.Parts {
		extents = append(extents, Extent{RemoteBuffer: u.Buffer, Offset: offset, Buf: part, Device: u.Devices.Of(n)})
		offset += uint64(len(part))
	}
	return extents
}

const (
	// A relayed value is written in about relaySteps steps, each of at least minRelayStep bytes.
	relaySteps, minRelayStep = 8, 2 * request.RelayBlock
	// maxReports bounds the slots that one upload takes for its reports.
	maxReports = 4
)

// writeRelayed writes values to mapped memory, a step at a time, and reports each step to the node so that it can relay those bytes.
// It goes on writing while its reports are under way. A report that finds no free slot is left out, which only delays the relay.
func (s *Session) writeRelayed(ctx context.Context, uploads []*Upload) (err error) {
	var reports []*StartedCall
	awaitOldest := func() {
		_, failure := reports[0].Await(ctx, func(int, request.Reply) error { return nil })
		reports, err = reports[1:], cmp.Or(err, failure)
	}
	for _, u := range uploads {
		step := max(u.Size/relaySteps/request.RelayBlock*request.RelayBlock, minRelayStep)
		cutter := extentCutter{maxBytes: int(step), maxPieces: math.MaxInt, rest: u.appendExtents(nil)}
		for offset := uint64(0); offset < u.Size && err == nil; offset += step {
			if len(reports) == maxReports {
				awaitOldest()
			}
			err = cmp.Or(err, s.Transfer(ctx, ToNode, cutter.next()))
			// The commit will tell the node of the very last step.
			if isLast := u == uploads[len(uploads)-1] && offset+step >= u.Size; isLast || err != nil {
				break
			}
			report, filled := new(StartedCall), &request.Filled{Handle: u.Handle, Offset: offset, Size: min(step, u.Size-offset)}
			if started := s.Start(report, []request.Request{filled}); started {
				reports = append(reports, report)
			}
		}
	}
	for len(reports) > 0 {
		awaitOldest()
	}
	return err
}

// maxUnreserved is the longest value that is worth sending before the node has agreed to take it.
const maxUnreserved = 8 << 20

// reserveFirstFor is how long a session keeps to the three steps, once the node has refused a put in a bulk call.
const reserveFirstFor = time.Second

// ReserveFirst says that the node has refused a put in a bulk call, as it does when it must first free memory. It is likely to
// refuse the next too, and each would waste a transfer.
func (s *Session) ReserveFirst() { s.reserveFirstUntil.Store(int64(clock.Now() + reserveFirstFor)) }

// PutsInOneCall reports whether a lone put of this size should skip the three steps, and go as a bulk call.
func (s *Session) PutsInOneCall(size int) bool {
	return s.bulk != nil && size >= MinBulkSize && size <= min(MaxUnstriped(), maxUnreserved) && int64(clock.Now()) > s.reserveFirstUntil.Load()
}
