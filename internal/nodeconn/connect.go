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

const (
	pathAuto = "auto"
	pathShm  = "shm"
	pathUCX  = "ucx"
	pathGRPC = "grpc"
)

// Path says how a session reaches its node. Its fields are those of the client's.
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
	return slices.DeleteFunc(append(all, candidate{name: pathGRPC}), func(c candidate) bool {
		if d.transport != pathAuto && d.transport != c.name {
			return true
		}
		rdmaOnly := d.ucx.DemandsRDMA() && (c.name == pathUCX || d.transport == pathAuto && c.name == pathGRPC)
		return rdmaOnly && c.choice.Mode != proto.UCXMode_UCX_MODE_RDMA
	})
}

// isPlainTCP reports whether the path would carry keys and values over TCP without TLS.
func (c candidate) isPlainTCP() bool {
	return c.name == pathUCX && c.choice.Mode != proto.UCXMode_UCX_MODE_RDMA
}

const skippedPlainTCP = "ucx over TCP: it has no TLS, so it is taken only if the transport is ucx"

// paths returns the candidates to try for a session, and why any better ones are ruled out. Whoever has turned
// TLS on expects TCP to be encrypted, so only a user who names UCX gets it over TCP.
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

// connect starts a session on the best path that works.
func (k *Conn) connect(ctx context.Context, address string) (*Session, error) {
	var skipped []string
	for try := 0; ; try++ {
		// A failed try may have used up its session, so each has its own.
		opened, err := control.Open(ctx, address)
		if err != nil {
			return nil, err
		}
		if found := clustermap.NodeID(opened.Info.GetLayout().GetIncarnation()); found != k.id {
			opened.Close()
			return nil, fmt.Errorf("the node at %s has been restarted or replaced", address)
		}
		candidates, ruledOut := k.dialer.paths(opened)
		withheld := opened.Info.GetWithheld()
		if len(candidates) == 0 && withheld != "" {
			opened.Close()
			return nil, fmt.Errorf("%w: no path to %s; it withholds %.300s", kvstore.ErrDenied, address, parse.Quote(withheld))
		} else if try >= len(candidates) {
			opened.Close()
			return nil, k.noPath(address, opened.Info, skipped)
		}
		conn, path, err := k.attach(ctx, opened, candidates[try])
		if err == nil {
			path.Address, path.Skipped = address, skipped
			// Only gRPC ranks below what was ruled out, unless the node withholds the better paths too.
			if path.Name == pathGRPC || withheld != "" {
				path.Skipped = slices.Concat(ruledOut, skipped)
			}
			return k.start(opened, conn, path), nil
		}
		if opened.Close(); ctx.Err() != nil {
			return nil, ctx.Err()
		} else if errors.Is(err, kvstore.ErrDenied) && len(candidates) == 1 {
			return nil, err
		}
		if skipped = append(skipped, fmt.Sprintf("%s: %v", candidates[try].name, err)); try == len(candidates)-1 {
			return nil, k.noPath(address, opened.Info, skipped)
		}
	}
}

func (k *Conn) noPath(address string, offer *proto.Opened, skipped []string) error {
	switch {
	case len(skipped) > 0:
		return fmt.Errorf("no path to %s: %s", address, strings.Join(skipped, "; "))
	case k.dialer.ucx.DemandsRDMA():
		return fmt.Errorf("the node at %s has no RDMA device in use", address)
	case len(offer.GetUcxModes()) > 0:
		return fmt.Errorf("the node at %s offers none of this client's UCX transports", address)
	default:
		return fmt.Errorf("the node at %s has no UCX: %w", address, ucx.ErrNotBuilt)
	}
}

func (k *Conn) attach(ctx context.Context, s *control.Session, to candidate) (conn transport.Conn, path Path, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	defer context.AfterFunc(s.Alive, cancel)()
	switch to.name {
	case pathShm:
		conn, err = shm.Dial(ctx, s.Info.GetShmSocket(), s.Info.GetShmUser(), s.Secret, s.Info.GetLayout().GetSize())
	case pathUCX:
		conn, path.UCXTransports, err = k.dialer.fabric.Dial(ctx, to.choice, s.LocalAddr, s.Secret, s.AttachUCX)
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
