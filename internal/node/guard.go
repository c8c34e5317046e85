package node

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	grpcpeer "google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// rule says who may begin a call. Its handler checks the keys.
type rule struct {
	// role is 0 for a call that is open to anyone.
	role auth.Role
	// pool is that whose limit the call counts toward, so that a flood of one kind leaves room for the others.
	pool pool
}

type pool uint8

const (
	// uncounted calls count as sessions, or are those of nodes.
	uncounted pool = iota
	// probePool is small, since anyone can fill it with messages that never end.
	probePool
	mapPool
	operatorPool
	tensorStorePool
	pools
)

// rules has every RPC. One that it lacks is refused.
var rules = map[string]rule{
	proto.Node_Status_FullMethodName:   {auth.ReadOnly, operatorPool},
	proto.Node_Admin_FullMethodName:    {auth.Admin, operatorPool},
	proto.Node_Map_FullMethodName:      {auth.ReadOnly, mapPool},
	proto.Node_Session_FullMethodName:  {auth.ReadOnly, uncounted},
	proto.Node_Exchange_FullMethodName: {auth.ReadOnly, uncounted},
	proto.Node_Watch_FullMethodName:    {auth.ReadOnly, uncounted},

	peer.Peer_Hello_FullMethodName:                 {auth.Node, uncounted},
	peer.Peer_Renew_FullMethodName:                 {auth.Node, uncounted},
	peer.Replication_Claim_FullMethodName:          {auth.Node, uncounted},
	peer.Replication_Compare_FullMethodName:        {auth.Node, uncounted},
	peer.Replication_FinishBackfill_FullMethodName: {auth.Node, uncounted},
	peer.Replication_Fetch_FullMethodName:          {auth.Node, uncounted},
	peer.Peer_Confirm_FullMethodName:               {auth.Node, uncounted},

	tsgrpc.KvStoreService_Read_FullMethodName:   {auth.ReadOnly, tensorStorePool},
	tsgrpc.KvStoreService_List_FullMethodName:   {auth.ReadOnly, tensorStorePool},
	tsgrpc.KvStoreService_Write_FullMethodName:  {auth.ReadWrite, tensorStorePool},
	tsgrpc.KvStoreService_Delete_FullMethodName: {auth.ReadWrite, tensorStorePool},

	grpc_health_v1.Health_Check_FullMethodName: {0, probePool},
	grpc_health_v1.Health_List_FullMethodName:  {0, probePool},
	grpc_health_v1.Health_Watch_FullMethodName: {auth.ReadOnly, operatorPool},

	grpc_reflection_v1.ServerReflection_ServerReflectionInfo_FullMethodName:      {auth.ReadOnly, operatorPool},
	grpc_reflection_v1alpha.ServerReflection_ServerReflectionInfo_FullMethodName: {auth.ReadOnly, operatorPool},
}

// call is what the guard knows of one that it has let in.
type call struct {
	grant *auth.Grant
	from  *origin
	pool  pool
	// stalled ends the call if its first message does not come, or for TensorStore's if the next does not move.
	stalled *time.Timer
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

func grantOf(ctx context.Context) *auth.Grant { return callOf(ctx).grant }

// Guard lets calls in before gRPC has read any of their messages.
type Guard struct {
	node *Node
	open [pools]atomic.Int64
	// holding has the bytes that each *call of TensorStore's holds, through the node's own client.
	holding sync.Map
}

const maxProbes = 64

func (g *Guard) limit(p pool) int {
	switch c := &g.node.config; p {
	case uncounted:
		return math.MaxInt
	case probePool:
		return maxProbes
	case mapPool:
		return max(c.MaxStreams, c.MaxSessions)
	default:
		return c.MaxStreams
	}
}

// Grant implements [tensorstore.Callers].
func (g *Guard) Grant(ctx context.Context) *auth.Grant { return grantOf(ctx) }

// ReportUsage implements [tensorstore.Callers].
func (g *Guard) ReportUsage(ctx context.Context, bytes int64) { g.holding.Store(callOf(ctx), bytes) }

var errTensorStoreOff = fmt.Errorf("%w: stock TensorStore has no credentials, so this node is closed to it; "+
	"use `rdram proxy`, or open a prefix with the node's --tensorstore-prefix", kvstore.ErrDenied)

// authenticate returns the grant of a caller's Authorization header.
func (n *Node) authenticate(from *origin, header string) (*auth.Grant, error) {
	if from.stranger != nil {
		return nil, from.stranger
	}
	if from.refusal != nil {
		return nil, from.refusal
	}
	return n.config.Keyring.Authenticate(header)
}

func (g *Guard) identify(from *origin, r rule, header string) (*auth.Grant, error) {
	grant, err := g.node.authenticate(from, header)
	switch open := g.node.config.TensorStorePrefixes; {
	case err == nil || r.pool != tensorStorePool || header != "":
		return grant, err
	case len(open) > 0:
		return &auth.Grant{Role: auth.ReadWrite, Prefixes: open}, nil
	case from.stranger != nil:
		return nil, from.stranger
	default:
		return nil, errTensorStoreOff
	}
}

// admit is a [tap.ServerInHandle].
func (g *Guard) admit(ctx context.Context, info *tap.Info) (context.Context, error) {
	n := g.node
	caller, _ := grpcpeer.FromContext(ctx)
	from := caller.Addr.(*origin)
	r, known := rules[info.FullMethodName]
	if !known {
		return nil, status.Error(codes.Unimplemented, "this node has no such call")
	}
	c := &call{from: from, pool: r.pool}
	if r.role != 0 {
		var err error
		if c.grant, err = g.identify(from, r, strings.Join(info.Header["authorization"], ",")); err != nil {
			return nil, status.Error(codes.Unauthenticated, n.refuse(refusedAccess, from.String(), err).Error())
		} else if err := c.grant.Has(r.role); err != nil {
			return nil, status.Error(codes.PermissionDenied, n.refuse(refusedAccess, from.String(), err).Error())
		}
	}
	if c.grant != nil && c.grant.Role == auth.Node {
		c.pool = uncounted
	}
	err := g.chargeConnection(c)
	if err != nil {
		return nil, status.Error(codes.ResourceExhausted, n.refuse(refusedConnections, from.String(), err).Error())
	}
	open := &g.open[c.pool]
	if limit := g.limit(c.pool); open.Add(1) > int64(limit) {
		open.Add(-1)
		err := fmt.Errorf("%w: it has reached its limit of %d such streams; see --max-streams", kvstore.ErrFull, limit)
		return nil, status.Error(codes.ResourceExhausted, n.refuse(refusedStreams, from.String(), err).Error())
	}
	// What the node does for a caller that it has checked, it does in its own name.
	ctx, end := context.WithCancelCause(auth.With(context.WithValue(ctx, callKey{}, c), n.config.Keyring.Identity()))
	stopWatching := func() bool { return true }
	if c.grant != nil {
		stopWatching = c.grant.OnRevoke(end)
	}
	c.stalled = time.AfterFunc(g.stallTime(), func() { end(errStalled) })
	occupy := from.seat.use
	if info.FullMethodName == proto.Node_Session_FullMethodName {
		occupy = from.seat.cover
	}
	vacate := occupy()
	context.AfterFunc(ctx, func() {
		vacate()
		stopWatching()
		c.stalled.Stop()
		open.Add(-1)
		end(nil)
	})
	return ctx, nil
}

// chargeConnection moves a connection that lasts without a session from the lobby to its share of the [budget].
func (g *Guard) chargeConnection(c *call) error {
	switch {
	case c.grant != nil && c.grant.Role == auth.Node:
		c.from.seat.release()
		return nil
	case c.pool == tensorStorePool:
		return c.from.seat.promote(func() (func(), error) { return g.node.charge(grpcCost) })
	default:
		return nil
	}
}

var errStalled = errors.New("the stream has stalled")

// stallTime is how long a call may hold memory while no message moves. The default is TensorStore's own deadline.
func (g *Guard) stallTime() time.Duration { return 6 * g.node.config.SessionTimeout }

// watchUnary is a [grpc.UnaryServerInterceptor], which runs once the message has come.
func watchUnary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	callOf(ctx).stalled.Stop()
	return handle(ctx, req)
}

// watch is a [grpc.StreamServerInterceptor].
func (g *Guard) watch(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	c := callOf(stream.Context())
	defer c.stalled.Stop()
	switch c.pool {
	case tensorStorePool:
		defer g.holding.Delete(c)
		stream = watchedStream{stream, func() { c.stalled.Reset(g.stallTime()) }}
	case uncounted:
		c.stalled.Stop() // a session has its own timeout
	default:
		stream = watchedStream{stream, func() { c.stalled.Stop() }}
	}
	return handle(service, stream)
}

type watchedStream struct {
	grpc.ServerStream
	moved func()
}

func (s watchedStream) SendMsg(m any) error {
	defer s.moved()
	return s.ServerStream.SendMsg(m)
}

func (s watchedStream) RecvMsg(m any) error {
	defer s.moved()
	return s.ServerStream.RecvMsg(m)
}
