package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// service answers the RPCs of proto/node.proto. The [Guard] has checked the caller's role before a method runs.
//
// Only the return of a streaming method interrupts the stream's Recv and Send. So such a method leaves those calls to other
// goroutines, and itself just waits for its session to end.
type service struct {
	proto.UnimplementedNodeServer
	node *Node
}

// Map returns the node's cluster map, or only what has changed since the caller's version of it.
func (v service) Map(_ context.Context, req *proto.MapRequest) (*proto.MapResponse, error) {
	n := v.node
	if _, err := n.agreeOnProtocol(req); err != nil {
		return nil, status.Error(codes.OutOfRange, err.Error())
	}
	response := &proto.MapResponse{Incarnation: uint64(n.id()), Leased: n.replicator.LeaseLeft() > 0}
	response.Folder, response.ResumedChanges = n.store.Recovered().Folder, n.store.Recovered().Changes
	if m := n.replicator.Map(); m != nil {
		response.Cluster = m.Cluster
		if m.Cluster != req.GetCluster() {
			response.Map = n.encodings.Encode(m, 0)
		} else if m.Version > req.GetVersion() {
			response.Map = n.encodings.Encode(m, req.GetVersion())
		}
	}
	return response, nil
}

// agreeOnProtocol returns the version to use with a caller, or a [compat.ErrMismatch]. A node that has no map yet uses the
// oldest version that it can, since its cluster may not be ready for a later one.
func (n *Node) agreeOnProtocol(caller compat.Message) (compat.Version, error) {
	theirs := compat.RangeOf(caller)
	active := max(compat.Min, theirs.Min)
	if m := n.replicator.Map(); m != nil {
		active = max(m.Protocol, compat.Min)
	}
	return compat.Agree(theirs, compat.Own(), min(active, compat.Max))
}

// Admin runs an operator's command.
func (v service) Admin(ctx context.Context, req *proto.AdminCommand) (*proto.AdminResponse, error) {
	c := callOf(ctx)
	if err := authorizeAdmin(c.grant, req); err != nil {
		return nil, v.node.guard.refuse(c, codes.PermissionDenied, monitor.RefusedAccess, err)
	}
	// A mistyped bucket is refused now, and not by every later call.
	if url := req.GetPolicy().GetBacking(); url != "" {
		if err := v.node.gateway.Probe(ctx, url); err != nil {
			return nil, status.Error(codes.FailedPrecondition, err.Error())
		}
	}
	response, err := v.node.member.Admin(ctx, req)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return response, nil
}

// errNoSession refuses a stream whose secret is unknown, or whose session already has such a stream.
var errNoSession = status.Error(codes.Unauthenticated, "no session is waiting for this stream")

// awaitEnd waits for a session to end, and returns the status for one of its streams.
func awaitEnd(s *session) error {
	<-s.alive.Done()
	cause := context.Cause(s.alive)
	if errors.Is(cause, compat.ErrMismatch) {
		return status.Error(codes.OutOfRange, cause.Error())
	}
	return status.Error(codes.Aborted, cause.Error())
}

// Exchange is the link of a session on the grpc path.
func (v service) Exchange(stream proto.Node_ExchangeServer) error {
	link, secret := grpcpath.Accept(stream)
	s := v.node.sessions.attach(secret)
	if s == nil {
		return errNoSession
	}
	v.node.background.Go(func() { v.node.serveLink(s, link) })
	return awaitEnd(s)
}

// Session opens a session, which lasts as long as the stream.
func (v service) Session(stream proto.Node_SessionServer) error {
	n, c := v.node, callOf(stream.Context())
	s := &session{peer: c.from.String(), grant: c.grant, counters: &n.counters}
	s.alive, s.end = context.WithCancelCause(n.alive)
	if err := n.sessions.add(s); err != nil {
		s.end(err)
		return n.guard.refuse(c, codes.ResourceExhausted, monitor.RefusedSessions, err)
	}
	timeout := n.config.SessionTimeout
	expiry := time.AfterFunc(timeout, func() { s.end(fmt.Errorf("the client was silent for %v", timeout)) })
	defer expiry.Stop()
	n.background.Go(func() { s.end(v.serveSession(s, stream, expiry)) })
	err := awaitEnd(s)
	n.sessions.remove(s)
	// A revoked token also ends the stream of the grpc path, and the link then reports that the client has left.
	cause := cmp.Or(s.grant.Revoked(), context.Cause(s.alive))
	if !errors.Is(cause, transport.ErrPeerGone) && n.alive.Err() == nil {
		n.config.Logger.Warn("session ended", "client", s.peer, "token", s.grant.Name, "reason", cause)
	}
	return err
}

// serveSession answers the messages on a session's stream, and returns why the session must end. The first message opens the
// session. Later ones renew its read lease or attach a UCX link, and each puts off the session's expiry.
func (v service) serveSession(s *session, stream proto.Node_SessionServer, expiry *time.Timer) error {
	n := v.node
	for first := true; s.alive.Err() == nil; first = false {
		req, err := stream.Recv()
		if cause := context.Cause(stream.Context()); errors.Is(cause, kvstore.ErrDenied) {
			return cause
		} else if err != nil {
			return transport.ErrPeerGone
		}
		expiry.Reset(n.config.SessionTimeout)
		response := &proto.SessionResponse{}
		switch {
		case first && req.GetOpen() != nil:
			protocol, err := n.agreeOnProtocol(req.GetOpen())
			if err != nil {
				return err
			}
			n.sessions.setProtocol(s, protocol)
			response.Response = &proto.SessionResponse_Opened{Opened: v.opened(s)}
		case !first && req.GetRenew() != nil:
			response.Response = &proto.SessionResponse_Lease{Lease: v.grantLease(req.GetRenew().GetLeaseEpoch())}
		case !first && req.GetAttachUcx() != nil && n.sessions.attach(s.secret) != nil:
			if mode := req.GetAttachUcx().GetMode(); !slices.Contains(v.ucxModes(s.grant), mode) {
				return s.refuse(monitor.RefusedAccess, fmt.Errorf("%w: this session is not offered %v", kvstore.ErrDenied, mode))
			}
			client, _ := peer.FromContext(stream.Context())
			link, attached, err := n.ucx.Accept(req.GetAttachUcx(), ipOf(client.LocalAddr), s.secret)
			if err != nil {
				return err
			}
			n.background.Go(func() { n.serveLink(s, link) })
			response.Response = &proto.SessionResponse_AttachedUcx{AttachedUcx: attached}
		default:
			return errors.New("a session request is out of order")
		}
		if err := stream.Send(response); err != nil {
			return transport.ErrPeerGone
		}
	}
	return nil
}

// opened returns what a new session needs to choose a path and to read the node's memory.
func (v service) opened(s *session) *proto.Opened {
	n, g := v.node, v.node.store.Geometry()
	opened := &proto.Opened{
		Secret:       s.secret[:],
		Protocol:     uint32(s.protocol),
		Layout:       &proto.Layout{Version: layout.Version, Size: g.Size, Incarnation: g.Incarnation},
		Lease:        v.grantLease(0),
		RenewNanos:   int64(n.member.Lease() / 2),
		TimeoutNanos: int64(n.config.SessionTimeout),
		UcxModes:     v.ucxModes(s.grant),
		Withheld:     n.whyNoDirectAccess(s.grant),
		Checked:      s.grant.Limited(),
	}
	if opened.GetWithheld() == "" {
		opened.Layout.Seed, opened.ShmSocket, opened.ShmUser = g.Seed, n.shmListener.Addr().String(), uint32(os.Geteuid())
	}
	return opened
}

// grantLease returns a read lease. It leaves out the set of partitions if the client knows that from the same lease epoch.
func (v service) grantLease(knownEpoch uint64) *proto.Lease {
	n, granted := v.node, v.node.replicator.GrantReadLease()
	lease := &proto.Lease{
		Nanos: int64(granted.Duration), LeaseEpoch: granted.LeaseEpoch, ClockMillis: time.Now().UnixMilli(),
		IndexSegments: n.store.IndexSegments(), SavedChanges: n.store.SavedChanges(), Folder: n.store.Recovered().Folder,
	}
	if knownEpoch != granted.LeaseEpoch {
		lease.Partitions = granted.Partitions
	}
	if m := n.replicator.Map(); m != nil {
		lease.MapVersion, lease.Touches = m.Version, n.store.Durable() || m.Policies.Evict()
		for _, policy := range m.Policies.Backed("") {
			lease.BackedPrefixes = append(lease.BackedPrefixes, []byte(policy.Prefix))
		}
	}
	return lease
}

// whyNoDirectAccess says why a session gets neither an rkey nor a mapping of the node's memory. It returns "" if it gets them.
func (n *Node) whyNoDirectAccess(grant *auth.Grant) string {
	switch {
	case n.config.RequireEncryption:
		return "shm and ucx: the node requires encryption"
	case grant.Limited():
		return "shm and ucx: the token is read-only or for a prefix, so the node checks each request"
	default:
		return ""
	}
}

// ucxModes returns the modes of UCX that a session may use. Even the two-sided one counts as direct access, because UCX's
// transport over TCP lets a peer write anywhere in the process.
func (v service) ucxModes(grant *auth.Grant) []proto.UCXMode {
	if v.node.whyNoDirectAccess(grant) != "" {
		return nil
	}
	return v.node.ucx.Modes()
}

// ipOf returns the IP address of a TCP address.
func ipOf(addr net.Addr) netip.Addr {
	tcp, _ := addr.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}
