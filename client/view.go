package client

import (
	"context"
	"errors"
	"math"
	"sync"

	"github.com/remotedram/remotedram/internal/base/fork"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// pin is a value that the node neither moves nor frees until the pin is released. The address in its buffer is that of
// the value's first byte, although only the selected range may be there.
type pin struct {
	nodeconn.SessionBuffer
	info kvstore.Info
	// offset and length are the range that the read's options selected.
	offset, length int64
}

var errCompound = errors.New("the value is compound, so no pin keeps its bytes")

// pinValue pins key's value. If the options refuse the value, it returns their error and a pin that has only the info. It does
// the same with errCompound.
func pinValue(ctx context.Context, s *nodeconn.Session, key string, want request.Want, opts ...kvstore.ReadOption) (pin, error) {
	req := &request.Get{Key: key, Options: request.NewReadOptions(opts...), Want: want, Handle: s.NewHandle(), MaxBytes: math.MaxInt64}
	if err := request.CheckRead(key, &req.Options); err != nil {
		return pin{}, err
	}
	reply, err := s.Do(ctx, req, req.Handle)
	if err != nil {
		return pin{}, err
	}
	offset, length, err := req.Options.Select(reply.Info.Size, reply.Info.Generation)
	if hidden.HasTrailer(reply.Info.Meta) {
		s.ReleaseHandles(ctx, req.Handle)
		hidden.Describe(&reply.Info)
		if !errors.Is(err, kvstore.ErrConflict) {
			err = errCompound
		}
	}
	if err != nil {
		return pin{info: reply.Info}, err
	}
	if reply.Addr == 0 {
		return pin{}, s.Fail(ctx, wire.ErrMalformed)
	}
	return pin{s.RetainBuffer(req.Handle, reply.Addr-uint64(offset)), reply.Info, offset, length}, nil
}

// View is a value to read in place. It does not change, whatever happens to its
// key, the client or the node, and it takes up the node's memory until it is released.
type View struct {
	bytes []byte
	pin   pin
	// If bytes are the node's memory, a forked child gets a copy of them, until stopCopying is called.
	stopCopying func()
	once        sync.Once
}

// errNotMapped says that a session's path is not shm. View then makes a copy, and attachWindow tries the next node.
var errNotMapped = errors.New("the node's memory is not mapped")

// View returns key's value, or a range of it, with no copy on the shm path. On
// other paths the view is a copy. A value of 256 bytes or more starts at a
// multiple of 16. The node cannot move a viewed value, so many long-lived views
// can keep its free memory too scattered for a large put.
//
// A striped value has no one place, and gives [errors.ErrUnsupported]. See [kvstore.Whole].
func (c *Client) View(ctx context.Context, key string, opts ...kvstore.ReadOption) (*View, kvstore.Info, error) {
	v, began := new(View), c.observer.begin()
	err := c.router.withSession(ctx, key, func(s *nodeconn.Session) (err error) {
		if s.Mapped() == nil {
			return errNotMapped
		}
		v.pin, err = pinValue(ctx, s, key, request.WantView, opts...)
		if err != nil {
			return err
		}
		if err := v.mapPinned(); err != nil {
			err = s.Fail(ctx, err)
			v.pin.Release(context.Background())
			return err
		}
		return nil
	})
	if errors.Is(err, errNotMapped) || c.fallback.takes(err) {
		v.bytes, v.pin.info, err = c.readOne(ctx, &readRequest{key: key, options: request.NewReadOptions(opts...), into: intoNew, forView: true})
	} else {
		if errors.Is(err, errCompound) {
			err = refuseView(v.pin.info)
		}
		c.observer.report(began, Event{Op: "get", Key: key, Bytes: v.pin.length, Err: err})
	}
	if err != nil {
		return nil, v.pin.info, err
	}
	return v, v.pin.info, nil
}

// refuseView returns the error for a view of a compound value.
func refuseView(info kvstore.Info) error {
	if info.Versioned {
		return compound.ErrVersioned
	}
	return errStripedView
}

// mapPinned finds the pinned bytes in the session's mapping of the node's memory.
func (v *View) mapPinned() error {
	s := v.pin.Session
	whole, err := s.Mapped().Slice(0, s.Control.Info.GetLayout().GetSize(), false)
	if err != nil {
		return err
	}
	v.bytes, err = s.Mapped().Slice(v.pin.Addr+uint64(v.pin.offset), uint64(v.pin.length), false)
	if err != nil {
		return err
	}
	v.stopCopying = fork.CopyForChild(whole, v.bytes)
	return nil
}

// Bytes returns the bytes, which are valid until Release. Writing to them crashes the process.
func (v *View) Bytes() []byte { return v.bytes }

// Release gives the memory back to the node. It may be repeated.
func (v *View) Release() {
	v.once.Do(func() {
		if v.stopCopying != nil {
			v.stopCopying()
		}
		v.bytes = nil
		v.pin.Release(context.Background())
	})
}
