package nodeconn

import (
	"context"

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
	requests := make([]request.Request, len(uploads))
	for i := range uploads {
		uploads[i].Handle = s.NewHandle()
		requests[i] = &uploads[i].Reserve
	}
	var extents []Extent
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
		// The parts lie back to back in the buffer.
		var offset uint64
		for n, part := range u.Parts {
			extents = append(extents, Extent{RemoteBuffer: u.Buffer, Offset: offset, Buf: part, Device: u.Devices.Of(n)})
			offset += uint64(len(part))
		}
		return nil
	})
	for i := answered; i < sent; i++ {
		uploads[i].Buffer.Handle = uploads[i].Handle
	}
	if err != nil {
		return err
	}
	return s.Transfer(ctx, ToNode, extents)
}
