package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/control"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/proto"
)

const (
	pathAuto = "auto"
	pathShm  = "shm"
	pathUCX  = "ucx"
	pathGRPC = "grpc"
)

// Path says how a client really reaches its node.
type Path struct {
	// Address is the node's, as HOST:PORT.
	Address string
	// Name is "shm", "ucx" or "grpc".
	Name string
	// OneSided is whether the client reads and writes the node's memory itself.
	OneSided bool
	// UCXTransports is what UCX chose, each as "transport/device".
	UCXTransports []string
	// Skipped says, for each better path that was tried, why it did not work.
	Skipped []string
}

// String returns a line such as "ucx (one-sided, rc_verbs/mlx5_0:1)".
func (p Path) String() string {
	sides := "two-sided"
	if p.OneSided {
		sides = "one-sided"
	}
	return fmt.Sprintf("%s (%s)", p.Name, strings.Join(append([]string{sides}, p.UCXTransports...), ", "))
}

// Path returns the path of the latest session.
func (c *Client) Path() Path {
	p := c.current.Load().path
	p.UCXTransports, p.Skipped = slices.Clone(p.UCXTransports), slices.Clone(p.Skipped)
	return p
}

// candidate is a path to try. mode is set for UCX.
type candidate struct {
	name string
	mode proto.UCXMode
}

// candidates returns the paths that the options allow and the node offers, best first.
func (o *options) candidates(modes []proto.UCXMode) []candidate {
	all := []candidate{{name: pathShm}}
	for _, mode := range modes {
		all = append(all, candidate{pathUCX, mode})
	}
	return slices.DeleteFunc(append(all, candidate{name: pathGRPC}), func(c candidate) bool {
		if o.transport != pathAuto && o.transport != c.name {
			return true
		}
		rdmaOnly := ucx.NamesDevices(o.devices) && (c.name == pathUCX || o.transport == pathAuto && c.name == pathGRPC)
		return rdmaOnly && c.mode != proto.UCXMode_UCX_MODE_RDMA
	})
}

// connect starts a session on the best path that works.
func (c *Client) connect(ctx context.Context) (*session, error) {
	var skipped []string
	for try := 0; ; try++ {
		// A failed try may have used up its session, so each has its own.
		opened, err := control.Open(ctx, c.address)
		if err != nil {
			return nil, err
		}
		candidates := c.options.candidates(opened.Info.GetUcxModes())
		if try >= len(candidates) {
			opened.Close()
			return nil, c.noPath(skipped)
		}
		conn, path, err := c.attach(ctx, opened, candidates[try])
		if err == nil {
			path.Address, path.Skipped = c.address, skipped
			return c.startSession(opened, conn, path), nil
		}
		if opened.Close(); ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if skipped = append(skipped, fmt.Sprintf("%s: %v", candidates[try].name, err)); try == len(candidates)-1 {
			return nil, c.noPath(skipped)
		}
	}
}

func (c *Client) noPath(skipped []string) error {
	switch {
	case len(skipped) > 0:
		return fmt.Errorf("no path to %s: %s", c.address, strings.Join(skipped, "; "))
	case ucx.NamesDevices(c.options.devices):
		return fmt.Errorf("the node at %s has no RDMA device in use", c.address)
	default:
		return fmt.Errorf("the node at %s has no UCX: %w", c.address, ucx.ErrNotBuilt)
	}
}

func (c *Client) attach(ctx context.Context, s *control.Session, to candidate) (conn transport.Conn, path Path, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	defer context.AfterFunc(s.Alive, cancel)()
	switch to.name {
	case pathShm:
		conn, err = shm.Dial(ctx, s.Info.GetShmSocket(), s.Secret, s.Info.GetLayout().GetSize())
	case pathUCX:
		conn, path.UCXTransports, err = c.fabric.Dial(ctx, to.mode, s.LocalAddr, s.Secret, s.AttachUCX)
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
	return conn, path, nil
}
