package nodeconn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/tcp"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// The names of the paths, as users give them.
const (
	pathAuto = "auto"
	pathShm  = "shm"
	pathUCX  = "ucx"
	pathTCP  = "tcp"
	pathGRPC = "grpc"
)

// Path says how a session reaches its node. It converts to the public client.Path, which documents the fields.
type Path struct {
	Address, Name          string
	OneSided, Emulated     bool
	UCXTransports, Skipped []string
	Checked, Encrypted     bool
}

// candidate is a path to try. choice is set for UCX.
type candidate struct {
	name   string
	choice ucx.Choice
}

// candidates returns the paths that the options allow and the node offers, best first.
func (d *Dialer) candidates(offer *proto.Opened, encrypted bool) (all []candidate) {
	if offer.GetShmSocket() != "" {
		all = append(all, candidate{name: pathShm})
	}
	for _, choice := range append([]ucx.Choice{ucx.Emulated}, d.choices...) {
		if slices.Contains(offer.GetUcxModes(), choice.Mode) {
			all = append(all, candidate{pathUCX, choice})
		}
	}
	return slices.DeleteFunc(append(all, candidate{name: pathTCP}, candidate{name: pathGRPC}), func(to candidate) bool {
		isAuto, isRDMA := d.transport == pathAuto, to.choice.Mode == proto.UCXMode_UCX_MODE_RDMA
		switch {
		case !isAuto && d.transport != to.name:
			return true
		case d.identity.RequireEncryption:
			return !to.hasTLS()
		case d.ucx.DemandsRDMA() && (isAuto || to.name == pathUCX):
			// A user who demands RDMA gets no silent fallback to TCP, but may still get shared memory.
			return !isRDMA && to.name != pathShm
		case isAuto && to.name == pathUCX:
			// UCX over TCP opens ports of its own, and has no TLS, which a user who has turned TLS on expects of TCP.
			return to.choice.Mode == proto.UCXMode_UCX_MODE_TCP || !isRDMA && encrypted
		default:
			return false
		}
	})
}

// hasTLS reports whether the path is encrypted whenever its session is.
func (c candidate) hasTLS() bool { return c.name == pathTCP || c.name == pathGRPC }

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
		candidates := c.dialer.candidates(opened.Info, opened.Encrypted)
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
			if withheld != "" {
				path.Skipped = slices.Insert(skipped, 0, fmt.Sprintf("%.300s", parse.Quote(withheld)))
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
		target := ucx.Target{Incarnation: uint64(c.id), Local: s.LocalAddr, Secret: s.Secret, Attach: s.AttachUCX}
		conn, path.UCXTransports, err = c.dialer.fabric.Dial(ctx, to.choice, target)
		if err == nil && conn.Memory() == nil && c.dialer.transport == pathAuto && !c.dialer.ucx.DemandsRDMA() {
			conn.ShutDown()
			conn.Close()
			err = fmt.Errorf("UCX would emulate one-sided reads on %s", strings.Join(path.UCXTransports, ", "))
		}
	case pathTCP:
		conn, err = tcp.Dial(ctx, TCPDialer(c.dialer.identity, s.Address, s.Encrypted), s.Secret, s.Timeout)
		if err != nil && s.Address != c.address {
			// An alias may be a load balancer, or a name with several addresses, and lead to another node this time.
			conn, err = tcp.Dial(ctx, TCPDialer(c.dialer.identity, c.address, s.Encrypted), s.Secret, s.Timeout)
		}
	default:
		conn, err = grpcpath.Dial(ctx, s.Node, s.Secret)
	}
	if errors.Is(err, context.Canceled) && s.Alive.Err() != nil {
		err = context.Cause(s.Alive)
	}
	if err != nil {
		return nil, Path{}, err
	}
	path.Name, path.Emulated = to.name, to.choice == ucx.Emulated
	path.OneSided = conn.Memory() != nil && !path.Emulated
	path.Checked, path.Encrypted = s.Info.GetChecked(), s.Encrypted && to.hasTLS()
	return conn, path, nil
}

// TCPDialer returns the function that opens the connections of the tcp path, for a session that is encrypted or not.
func TCPDialer(id *auth.Identity, address string, encrypted bool) tcp.Dialer {
	return func(ctx context.Context) (s tcp.Stream, err error) {
		conn, err := id.DialOver(ctx, address, func(socket *net.TCPConn) net.Conn {
			s.Socket = tcp.NewSocket(socket, socket)
			return s.Socket
		})
		if err != nil {
			return tcp.Stream{}, err
		} else if conn.Encrypted != encrypted {
			// The connection would carry the session's secret.
			return tcp.Stream{}, errors.Join(errors.New("TLS has been turned on or off since the session began"), conn.Close())
		}
		s.Inner, s.Encrypted = conn.Conn, conn.Encrypted
		return s, nil
	}
}
