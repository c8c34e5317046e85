package client

import (
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

// attach is Reserve with [request.Window]. All clients of a host try its nodes in the same order.
func (c *Client) attach(ctx context.Context, name string, size int64) (*Reservation, error) {
	routes := c.routes.Load()
	if routes.m == nil {
		return nil, errForming
	}
	var local []clustermap.NodeID
	for _, member := range routes.m.Members {
		if member.Host == host.ID() && routes.nodes[member.ID] != nil {
			local = append(local, member.ID)
		}
	}
	slices.Sort(local)
	r, err := new(Reservation), errNotMapped
	for i := 0; i < len(local) && errors.Is(err, errNotMapped); i++ {
		err = onNode(ctx, routes.nodes[local[i]], func(s *nodeconn.Session) error {
			if s.Mapped() == nil {
				return errNotMapped
			}
			req := &request.Attach{Name: name, Size: uint64(size), Handle: s.NewHandle()}
			reply, err := s.Do(ctx, req, req.Handle)
			if err != nil {
				return err
			} else if r.bytes, err = s.Mapped().Slice(reply.Addr, req.Size, true); err != nil {
				return s.Fail(ctx, err)
			}
			s.Retain()
			r.room = room{session: s, RemoteBuffer: nodeconn.RemoteBuffer{Handle: req.Handle, Addr: reply.Addr}, size: size}
			return nil
		})
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}
