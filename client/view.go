package client

import (
	"context"
	"errors"
	"math"
	"sync"

	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// pin is a value that the node keeps in place for one session.
type pin struct {
	session *session
	held
	info kvstore.Info
	// The bytes that the read's options selected.
	offset, length int64
}

// pin pins key's value, unless the plan refuses it. Then only info is set.
func (s *session) pin(ctx context.Context, key string, terms plan.Read, want wire.Want) (pin, error) {
	request := wire.Request{Op: wire.OpGet, Key: key, Read: terms, Want: want, Handle: s.handles.Add(1), Size: math.MaxInt64}
	if err := request.Check(); err != nil {
		return pin{}, err
	}
	reply, err := s.ask(ctx, request)
	if err != nil {
		return pin{}, err
	}
	offset, length, err := terms.Select(reply.Info.Size, reply.Info.Generation)
	if err != nil {
		return pin{info: reply.Info}, err
	}
	if reply.Addr == 0 {
		return pin{}, s.failed(ctx, wire.ErrMalformed)
	}
	s.retain()
	return pin{s, held{request.Handle, reply.Addr}, reply.Info, offset, length}, nil
}

func (p *pin) release() {
	if p.session != nil {
		p.session.drop(context.Background(), p.handle)
		p.session.release()
		p.session = nil
	}
}

// View is a value to read in place. It does not change, whatever happens to its
// key, the client or the node, and it holds the node's memory until it is released.
type View struct {
	bytes []byte
	pin   pin
	once  sync.Once
}

var errNotMapped = errors.New("the node's memory is not mapped")

// View returns key's value, or a range of it, with no copy on the shm path. On
// other paths the view is a copy. A value of 256 bytes or more starts at a
// multiple of 16. The node cannot move a viewed value, so many long-lived views
// can keep its free memory too scattered for a large put.
func (c *Client) View(ctx context.Context, key string, opts ...kvstore.ReadOption) (*View, kvstore.Info, error) {
	v := new(View)
	err := c.withSession(ctx, func(s *session) (err error) {
		if s.mapped() == nil {
			return errNotMapped
		}
		if v.pin, err = s.pin(ctx, key, plan.ForRead(opts...), wire.WantView); err != nil {
			return err
		}
		if v.bytes, err = s.mapped().Slice(v.pin.addr+uint64(v.pin.offset), uint64(v.pin.length), false); err != nil {
			err = s.failed(ctx, err)
			v.pin.release()
		}
		return err
	})
	if errors.Is(err, errNotMapped) {
		v.bytes, v.pin.info, err = c.Get(ctx, key, opts...)
	}
	if err != nil {
		return nil, v.pin.info, err
	}
	return v, v.pin.info, nil
}

// Bytes returns the bytes, which are valid until Release. Writing to them crashes the process.
func (v *View) Bytes() []byte { return v.bytes }

// Release gives the memory back to the node. It may be repeated.
func (v *View) Release() {
	v.once.Do(func() {
		v.bytes = nil
		v.pin.release()
	})
}
