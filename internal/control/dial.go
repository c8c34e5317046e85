// Package control is the client's side of a node's gRPC port: it opens a
// session, keeps its lease, and asks for status.
package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"
	"unicode"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/proto"
)

// openTime bounds connecting to a node and getting its first answer.
const openTime = 10 * time.Second

// channel is gRPC over exactly one socket. So all its streams reach the same
// incarnation of a node, and gRPC's proxies and back-off play no part.
type channel struct {
	*grpc.ClientConn
	socket net.Conn
}

func dial(ctx context.Context, address string) (*channel, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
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
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDisableRetry(),
		grpc.WithStaticStreamWindowSize(grpcpath.Window), grpc.WithStaticConnWindowSize(2*grpcpath.Window),
		grpc.WithReadBufferSize(grpcpath.BufferSize), grpc.WithWriteBufferSize(grpcpath.BufferSize))
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return &channel{conn, socket}, nil
}

// close shuts the socket first, since gRPC would wait to say goodbye to a frozen node.
func (c *channel) close() {
	_ = c.socket.Close()
	_ = c.Close()
}

// Status asks the node at address, a HOST:PORT, for its status.
func Status(ctx context.Context, address string) (*proto.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, openTime)
	defer cancel()
	c, err := dial(ctx, address)
	if err != nil {
		return nil, err
	}
	defer c.close()
	response, err := proto.NewNodeClient(c).Status(ctx, &proto.StatusRequest{})
	if err != nil {
		return nil, fmt.Errorf("ask %s for its status: %w", address, plain(err))
	}
	return response, nil
}

// plain keeps only the words of a gRPC error, as printable text.
func plain(err error) error {
	return errors.New(strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, status.Convert(err).Message()))
}
