package node

import (
	"cmp"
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
	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/node/port"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// rule says who may begin a call. The call's method checks which keys the caller may use.
type rule struct {
	// role is 0 for a call that is open to anyone.
	role auth.Role
	pool pool
}

// pool is a kind of call with its own limit on how many may be under way, so that a flood of one kind does not stop the others.
type pool uint8

const (
	// uncounted calls count as sessions, or are those of nodes.
	uncounted pool = iota
	// probePool is small, since anyone can fill it with messages that never end.
	probePool
	mapPool
	operatorPool
	tensorStorePool
	// stablePool has the calls of the stable service that use keys, except for its waits, which may last for ever.
	stablePool
	waitPool
	pools
)

// usesGateway reports whether the pool's calls reach keys through the node's [Gateway].
func (p pool) usesGateway() bool { return p == tensorStorePool || p == stablePool || p == waitPool }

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

	proto.Store_Nodes_FullMethodName:  {auth.ReadOnly, mapPool},
	proto.Store_Get_FullMethodName:    {auth.ReadOnly, stablePool},
	proto.Store_Open_FullMethodName:   {auth.ReadOnly, stablePool},
	proto.Store_List_FullMethodName:   {auth.ReadOnly, stablePool},
	proto.Store_Wait_FullMethodName:   {auth.ReadOnly, waitPool},
	proto.Store_Put_FullMethodName:    {auth.ReadWrite, stablePool},
	proto.Store_Delete_FullMethodName: {auth.ReadWrite, stablePool},
	proto.Store_Flush_FullMethodName:  {auth.ReadWrite, stablePool},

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

// call is what the guard knows of a call. It travels in the call's context.
type call struct {
	// grant allows nothing if the call is open to anyone.
	grant *auth.Grant
	from  *port.Origin
	pool  pool
	// stalled ends the call if its first message does not come. A call of the gateway also ends if a later one is stuck.
	stalled *time.Timer
}

type callKey struct{}

// callOf returns the call that ctx belongs to. Every method of the gRPC server gets such a context.
func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

// Guard admits or refuses each gRPC call by its rule. It does so before gRPC has read any of the call's messages, so that a
// caller who is refused cannot make the node buffer one. It is safe for concurrent use.
type Guard struct {
	config   *Config
	budget   *budget
	counters *monitor.Counters
	// open counts the calls under way in each pool.
	open [pools]atomic.Int64
	// heldBytes has, for each *call of the gateway, the int64 size of what it has pinned or reserved.
	heldBytes sync.Map
	// stopping is set when the node begins to close. stableCallEnded is when a call of stablePool last ended, by [clock.Now].
	stopping        atomic.Bool
	stableCallEnded atomic.Int64
}

// poolLimits returns how many calls each pool may have. Every client asks for the map, so that pool is no smaller than the
// sessions.
func poolLimits(c *Config) [pools]int {
	return [pools]int{
		uncounted: math.MaxInt, probePool: 64, mapPool: max(c.MaxStreams, c.MaxSessions),
		operatorPool: c.MaxStreams, tensorStorePool: c.MaxStreams, stablePool: c.MaxStreams, waitPool: c.MaxStreams,
	}
}

// Grant returns what the caller may do. ctx must be that of a call.
func (g *Guard) Grant(ctx context.Context) *auth.Grant { return callOf(ctx).grant }

// ReportUsage records how many bytes a call of the gateway has pinned or reserved, for the node's status.
func (g *Guard) ReportUsage(ctx context.Context, bytes int64) { g.heldBytes.Store(callOf(ctx), bytes) }

// holders describes the calls that have been reported to ReportUsage and are still under way.
func (g *Guard) holders() (all []*proto.Holder) {
	for key, bytes := range g.heldBytes.Range {
		c := key.(*call)
		all = append(all, &proto.Holder{Client: c.from.String(), Token: c.grant.Name, HeldBytes: uint64(bytes.(int64))})
	}
	return all
}

// refuse counts and logs that a call has been refused, and returns the status for its caller.
func (g *Guard) refuse(c *call, code codes.Code, reason monitor.Reason, err error) error {
	return status.Error(code, g.counters.Refuse(reason, c.from.String(), err).Error())
}

var errTensorStoreOff = fmt.Errorf("%w: stock TensorStore has no credentials, so this node is closed to it; "+
	"use `rdram proxy`, or open a prefix with the node's --tensorstore-prefix", kvstore.ErrDenied)

// authenticate returns the grant of a call with the given Authorization header. Stock TensorStore can send no credentials, so
// its calls get the prefixes that are open to it, if there are any.
func (g *Guard) authenticate(c *call, header string) (*auth.Grant, error) {
	grant, err := c.from.Authenticate(g.config.Keyring, header)
	switch {
	case err == nil || c.pool != tensorStorePool || header != "":
		return grant, err
	case len(g.config.TensorStorePrefixes) > 0:
		return &auth.Grant{Role: auth.ReadWrite, Prefixes: g.config.TensorStorePrefixes}, nil
	default:
		return nil, cmp.Or(c.from.UserErr, errTensorStoreOff)
	}
}

// admit is a [tap.ServerInHandle]. It checks a call's credentials and limits, and returns the call's context. That context ends
// if the caller's token is revoked, or if the call stalls.
func (g *Guard) admit(ctx context.Context, info *tap.Info) (_ context.Context, err error) {
	r, known := rules[info.FullMethodName]
	if !known {
		return nil, status.Error(codes.Unimplemented, "this node has no such call")
	}
	caller, _ := grpcpeer.FromContext(ctx)
	c := &call{grant: new(auth.Grant), from: caller.Addr.(*port.Origin), pool: r.pool}
	if r.role != 0 {
		c.grant, err = g.authenticate(c, strings.Join(info.Header["authorization"], ","))
		if err != nil {
			return nil, g.refuse(c, codes.Unauthenticated, monitor.RefusedAccess, err)
		}
		if err := c.grant.Has(r.role); err != nil {
			return nil, g.refuse(c, codes.PermissionDenied, monitor.RefusedAccess, err)
		}
	}
	// The connections of nodes and of the gateway's callers last without a session, so they move from the lobby to their part of the budget.
	if c.grant.Role == auth.Node {
		c.pool = uncounted
		c.from.Conn.Exempt()
	} else if c.pool.usesGateway() {
		if err := c.from.Conn.Promote(func() (func(), error) { return g.budget.charge(grpcCost) }); err != nil {
			return nil, g.refuse(c, codes.ResourceExhausted, monitor.RefusedConnections, err)
		}
	}
	open, limit := &g.open[c.pool], poolLimits(g.config)[c.pool]
	if count := open.Add(1); count > int64(limit) {
		open.Add(-1)
		err := fmt.Errorf("%w: it has reached its limit of %d such streams; see --max-streams", kvstore.ErrFull, limit)
		return nil, g.refuse(c, codes.ResourceExhausted, monitor.RefusedStreams, err)
	}
	// The call is counted first, so that finishStableCalls waits for every call that passes this check.
	if (c.pool == stablePool || c.pool == waitPool) && g.stopping.Load() {
		open.Add(-1)
		return nil, status.Error(codes.Unavailable, "the node is stopping")
	}
	if c.pool == stablePool {
		g.counters.StableCalls.Add(1)
	}
	// Whatever the node asks of others for a caller that it has checked, it asks with its own credentials.
	ctx, end := context.WithCancelCause(auth.With(context.WithValue(ctx, callKey{}, c), g.config.Keyring.Identity()))
	stopOnRevoke := c.grant.OnRevoke(end)
	c.stalled = time.AfterFunc(g.stallTimeout(), func() { end(errStalled) })
	begin := c.from.Conn.BeginCall
	if info.FullMethodName == proto.Node_Session_FullMethodName {
		begin = c.from.Conn.BeginSession
	}
	done := begin()
	context.AfterFunc(ctx, func() {
		done()
		stopOnRevoke()
		c.stalled.Stop()
		if c.pool == stablePool {
			g.stableCallEnded.Store(int64(clock.Now()))
		}
		open.Add(-1)
		end(nil)
	})
	return ctx, nil
}

var errStalled = errors.New("the stream has stalled")

// stallTimeout is how long a call may keep memory while no message moves. By default it equals TensorStore's own deadline.
func (g *Guard) stallTimeout() time.Duration { return 6 * g.config.SessionTimeout }

// interceptUnary is a [grpc.UnaryServerInterceptor]. It runs once the call's one message has come, so the call cannot stall.
func interceptUnary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	callOf(ctx).stalled.Stop()
	return handle(ctx, req)
}

// interceptStream is a [grpc.StreamServerInterceptor]. It resets or stops the call's stall timer as messages move.
func (g *Guard) interceptStream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	c := callOf(stream.Context())
	defer c.stalled.Stop()
	defer g.heldBytes.Delete(c)
	switch c.pool {
	case tensorStorePool, stablePool:
		stream = observedStream{stream, func() { c.stalled.Reset(g.stallTimeout()) }}
	case uncounted:
		c.stalled.Stop() // A session has its own timeout.
	default:
		stream = observedStream{stream, func() { c.stalled.Stop() }}
	}
	return handle(service, stream)
}

// observedStream calls moved after each message that it sends or receives.
type observedStream struct {
	grpc.ServerStream
	moved func()
}

func (s observedStream) SendMsg(m any) error {
	defer s.moved()
	return s.ServerStream.SendMsg(m)
}

func (s observedStream) RecvMsg(m any) error {
	defer s.moved()
	return s.ServerStream.RecvMsg(m)
}
