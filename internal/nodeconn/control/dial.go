// Package control is the caller's side of a node's gRPC port. It opens sessions, keeps their read leases, and makes
// single calls such as Status. It carries no keys or values.
//
//	dial.go       a Channel, which is gRPC over one socket, and single calls
//	channels.go   a cache of Channels by address
//	session.go    the handshake of a Session, and its stream
//	lease.go      the read lease, and the loop that renews it
//
// Its invariant is that a lease never runs longer here than at the node that granted it. Its only lock, Channels.mu, is
// not held while dialing or calling.
package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// openTimeout bounds connecting to a node and getting its first answer.
const openTimeout = 10 * time.Second

// maxResponse is enough for the largest map, status or list of unsettled keys.
const maxResponse = 64 << 20

// Channel is gRPC over exactly one socket. So all its streams reach the same
// incarnation of a node, and gRPC's proxies and back-off play no part.
type Channel struct {
	*grpc.ClientConn
	socket *auth.Conn
	// calls counts the calls under way, and lastCall is when the latest ended. [Channels] keeps them under its lock.
	calls    int
	lastCall time.Time
}

// bearer sends a token with every call, unless it is empty.
type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if b == "" {
		return nil, nil
	}
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

// RequireTransportSecurity is false because TLS is below gRPC, which does not see it.
func (bearer) RequireTransportSecurity() bool { return false }

// Dial connects to a HOST:PORT, as the identity that ctx has.
func Dial(ctx context.Context, address string) (*Channel, error) {
	return dial(ctx, address, grpcpath.BufferSize)
}

// callBufferSize is the size of the buffers of a channel that carries no session. The leader has one such to every node.
const callBufferSize = 16 << 10

func dial(ctx context.Context, address string, bufferSize int) (*Channel, error) {
	id, _ := auth.From(ctx)
	socket, err := id.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	// gRPC gets the socket once. When that is lost the channel is too, where gRPC would otherwise reconnect.
	unused := make(chan net.Conn, 1)
	unused <- socket
	conn, err := grpc.NewClient("passthrough:///node",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			select {
			case socket := <-unused:
				return socket, nil
			default:
				return nil, errors.New("connection lost")
			}
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithPerRPCCredentials(bearer(socket.Token)), grpc.WithDisableRetry(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponse)),
		grpc.WithStaticStreamWindowSize(grpcpath.Window), grpc.WithStaticConnWindowSize(2*grpcpath.Window),
		grpc.WithReadBufferSize(bufferSize), grpc.WithWriteBufferSize(bufferSize))
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return &Channel{ClientConn: conn, socket: socket}, nil
}

// Encrypted reports whether the channel has TLS.
func (c *Channel) Encrypted() bool { return c.socket.Encrypted }

// Close shuts the socket first, since gRPC would wait to say goodbye to a frozen node.
func (c *Channel) Close() {
	_ = c.socket.Close()
	_ = c.ClientConn.Close()
}

// Refusal is a node's own answer to a call, as opposed to a failure to reach it.
type Refusal struct{ error }

// Call makes one call on a connection of its own. Without a deadline it still gives up on a silent node.
func Call[Request, Response any](ctx context.Context, address string,
	call func(proto.NodeClient, context.Context, Request, ...grpc.CallOption) (Response, error), req Request,
) (Response, error) {
	var own Channels
	defer own.Close()
	return CallOver(ctx, &own, address, call, req)
}

// CallOver is [Call] on a connection that channels keeps. The call must be safe to repeat.
func CallOver[Request, Response any](ctx context.Context, channels *Channels, address string,
	call func(proto.NodeClient, context.Context, Request, ...grpc.CallOption) (Response, error), req Request,
) (response Response, err error) {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, openTimeout)
		defer cancel()
	}
	err = channels.Call(ctx, address, func(c *Channel) (err error) {
		response, err = call(proto.NewNodeClient(c), ctx, req)
		return err
	})
	if answer, called := status.FromError(err); answer.Code() == codes.FailedPrecondition {
		err = &Refusal{PlainError(err)}
	} else if err != nil && called {
		err = fmt.Errorf("ask %s: %w", address, cmp.Or(ctx.Err(), PlainError(err)))
	}
	return response, err
}

// Status asks the node at address, a HOST:PORT, for its cluster's status.
func Status(ctx context.Context, address string) (*proto.StatusResponse, error) {
	return Call(ctx, address, proto.NodeClient.Status, &proto.StatusRequest{})
}

// ErrNotJoined means that a node has no cluster map yet.
var ErrNotJoined = errors.New("this node has not joined a cluster; see `rdram status`")

// NewMapRequest asks for what has changed since a version of a cluster's map. With zeros it asks for the whole map.
func NewMapRequest(cluster, version uint64) *proto.MapRequest {
	return &proto.MapRequest{Cluster: cluster, Version: version, ProtocolMin: uint32(compat.Min), ProtocolMax: uint32(compat.Max)}
}

// FetchMap returns the cluster map that the node at address has, and that node's ID. It returns [ErrNotJoined] if there is no map.
func FetchMap(ctx context.Context, address string) (*clustermap.Map, clustermap.NodeID, error) {
	answer, err := Call(ctx, address, proto.NodeClient.Map, NewMapRequest(0, 0))
	if err != nil {
		return nil, 0, err
	}
	if len(answer.GetMap()) == 0 {
		return nil, 0, ErrNotJoined
	}
	var none *clustermap.Map // The request named no version, so the answer is a whole map and not a change.
	m, err := none.Update(answer.GetMap())
	return m, clustermap.NodeID(answer.GetIncarnation()), err
}

// PlainError turns a gRPC error into one for users. It keeps the message, as printable text, and wraps
// [kvstore.ErrDenied], [kvstore.ErrFull] or [compat.ErrMismatch] if the code means one of them.
func PlainError(err error) error {
	var kind error
	switch status.Code(err) {
	case codes.Unauthenticated, codes.PermissionDenied:
		kind = kvstore.ErrDenied
	case codes.ResourceExhausted:
		kind = kvstore.ErrFull
	case codes.OutOfRange:
		kind = compat.ErrMismatch
	}
	return request.RemoteError(kind, status.Convert(err).Message())
}
