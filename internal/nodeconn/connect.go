package nodeconn

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// The names of the paths, as users give them.
const (
	pathAuto = "auto"
	pathShm  = "shm"
	pathUCX  = "ucx"
	pathGRPC = "grpc"
)

// Path says how a session reaches its node. It converts to the public client.Path, which documents the fields.
type Path struct {
	Address, Name          string
	OneSided               bool
	UCXTransports, Skipped []string
	Checked, Encrypted     bool
}

// candidate is a path to try. choice is set for UCX.
type candidate struct {
	name   string
	choice ucx.Choice
}

// candidates returns the paths that the options allow and the node offers, best first.
func (d *Dialer) candidates(offer *proto.Opened) (all []candidate) {
	if offer.GetShmSocket() != "" {
		all = append(all, candidate{name: pathShm})
	}
	for _, choice := range append([]ucx.Choice{ucx.Emulated}, d.choices...) {
		if slices.Contains(offer.GetUcxModes(), choice.Mode) {
			all = append(all, candidate{pathUCX, choice})
		}
	}
	return slices.DeleteFunc(append(all, candidate{name: pathGRPC}), func(to candidate) bool {
		otherWasNamed := d.transport != pathAuto && d.transport != to.name
		// A user who demands RDMA gets no silent fallback to TCP, but may still get shared memory.
		rdmaOnly := d.ucx.DemandsRDMA() && (to.name == pathUCX || d.transport == pathAuto && to.name == pathGRPC)
		return otherWasNamed || rdmaOnly && to.choice.Mode != proto.UCXMode_UCX_MODE_RDMA
	})
}

// isPlainTCP reports whether the path would carry keys and values over TCP without TLS.
func (c candidate) isPlainTCP() bool {
	return c.name == pathUCX && c.choice.Mode != proto.UCXMode_UCX_MODE_RDMA
}

const skippedPlainTCP = "ucx over TCP: it has no TLS, so it is taken only if the transport is ucx"

// paths returns the candidates to try for a session, and the reasons why any others are ruled out. A user who has turned
// TLS on expects TCP to be encrypted. So with TLS, UCX over TCP is tried only if the user has named UCX.
func (d *Dialer) paths(s *control.Session) (usable []candidate, ruledOut []string) {
	withheld := s.Info.GetWithheld()
	if withheld != "" {
		ruledOut = append(ruledOut, fmt.Sprintf("%.300s", parse.Quote(withheld)))
	}
	usable = d.candidates(s.Info)
	if s.Encrypted && d.transport == pathAuto && slices.ContainsFunc(usable, candidate.isPlainTCP) {
		usable = slices.DeleteFunc(usable, candidate.isPlainTCP)
		ruledOut = append(ruledOut, skippedPlainTCP)
	}
	return usable, ruledOut
}

// connect starts a session on the best path that works. It fails if the node at address is another incarnation.
func (c *Conn) connect(ctx context.Context, address string) (*Session, error) {
	// skipped says why each path so far has failed, so its length is the index of the next candidate.
	var skipped []string
	for {
		// A path that fails may have used up its control session, so each path gets one of its own.
		opened, err := control.Open(ctx, address)
		if err != nil {
			return nil, err
		}
		candidates, ruledOut := c.dialer.paths(opened)
		withheld := opened.Info.GetWithheld()
		switch {
		case clustermap.NodeID(opened.Info.GetLayout().GetIncarnation()) != c.id:
			err = fmt.Errorf("the node at %s has been restarted or replaced", address)
		case len(candidates) == 0 && withheld != "":
			err = fmt.Errorf("%w: no path to %s; it withholds %.300s", kvstore.ErrDenied, address, parse.Quote(withheld))
		case len(skipped) >= len(candidates):
			err = c.noPath(address, opened.Info, skipped)
		}
		if err != nil {
			opened.Close()
			return nil, err
		}
		next := candidates[len(skipped)]
		conn, path, err := c.dialPath(ctx, opened, next)
		if err == nil {
			path.Address, path.Skipped = address, skipped
			// Skipped lists only better paths. Those that were ruled out are better than gRPC, or were withheld.
			if path.Name == pathGRPC || withheld != "" {
				path.Skipped = slices.Concat(ruledOut, skipped)
			}
			return c.startSession(opened, conn, path), nil
		}
		opened.Close()
		skipped = append(skipped, fmt.Sprintf("%s: %v", next.name, err))
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, kvstore.ErrDenied) && len(candidates) == 1:
			return nil, err
		case len(skipped) == len(candidates):
			return nil, c.noPath(address, opened.Info, skipped)
		}
	}
}

// noPath returns the error for a node that no path reaches.
func (c *Conn) noPath(address string, offer *proto.Opened, skipped []string) error {
	switch {
	case len(skipped) > 0:
		return fmt.Errorf("no path to %s: %s", address, strings.Join(skipped, "; "))
	case c.dialer.ucx.DemandsRDMA():
		return fmt.Errorf("the node at %s has no RDMA device in use", address)
	case len(offer.GetUcxModes()) > 0:
		return fmt.Errorf("the node at %s offers none of this client's UCX transports", address)
	default:
		return fmt.Errorf("the node at %s has no UCX: %w", address, ucx.ErrNotBuilt)
	}
}

// dialPath attaches one data path to a control session. A new transport gets a case here, and a rank in candidates.
func (c *Conn) dialPath(ctx context.Context, s *control.Session, to candidate) (conn transport.Conn, path Path, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	defer context.AfterFunc(s.Alive, cancel)()
	switch to.name {
	case pathShm:
		conn, err = shm.Dial(ctx, s.Info.GetShmSocket(), s.Info.GetShmUser(), s.Secret, s.Info.GetLayout().GetSize())
	case pathUCX:
		conn, path.UCXTransports, err = c.dialer.fabric.Dial(ctx, to.choice, s.LocalAddr, s.Secret, s.AttachUCX)
	default:
		conn, err = grpcpath.Dial(ctx, s.Node, s.Secret)
	}
	if errors.Is(err, context.Canceled) && s.Alive.Err() != nil {
		err = context.Cause(s.Alive)
	}
	if err != nil {
		return nil, Path{}, err
	}
	path.Name, path.OneSided = to.name, conn.Memory() != nil
	path.Checked, path.Encrypted = s.Info.GetChecked(), s.Encrypted && to.name == pathGRPC
	return conn, path, nil
}
