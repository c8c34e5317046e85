package client

import (
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/session"
	"github.com/remotedram/remotedram/internal/wire"
)

// attach is Reserve with [plan.Window]. All clients of a host try its nodes in the same order.
func (c *Client) attach(ctx context.Context, name string, size int64) (*Reservation, error) {
	routes := c.routes.Load()
	if routes.m == nil {
		return nil, errForming
	}
	var local []partition.NodeID
	for _, member := range routes.m.Members {
		if member.Host == partition.ThisHost() && routes.nodes[member.ID] != nil {
			local = append(local, member.ID)
		}
	}
	slices.Sort(local)
	r, err := new(Reservation), errNotMapped
	for i := 0; i < len(local) && errors.Is(err, errNotMapped); i++ {
		err = onNode(ctx, routes.nodes[local[i]], func(s *session.Session) error {
			if s.Mapped() == nil {
				return errNotMapped
			}
			request := wire.Request{Op: wire.OpAttach, Key: name, Size: uint64(size), Handle: s.NewHandle()}
			reply, err := s.Ask(ctx, request)
			if err != nil {
				return err
			} else if r.bytes, err = s.Mapped().Slice(reply.Addr, request.Size, true); err != nil {
				return s.Failed(ctx, err)
			}
			s.Retain()
			r.room = room{session: s, Held: session.Held{Handle: request.Handle, Addr: reply.Addr}, size: size}
			return nil
		})
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}
