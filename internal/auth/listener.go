package auth

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"
)

// A connection from a user who is not served stays open for refusedTime, so that its calls can be told why they fail.
// Beyond maxRefused such connections the listener hangs up at once, so that other users cannot use up the process's
// descriptors.
const (
	refusedTime = 5 * time.Second
	maxRefused  = 16
)

// Restrict limits a gRPC server on a loopback listener to these users. The server must be created with the returned
// option, and must serve the returned listener. server is as for [Users.CheckCaller].
func (u Users) Restrict(listener net.Listener, server string) (net.Listener, grpc.ServerOption) {
	return &usersListener{listener, u, server, make(chan struct{}, maxRefused)}, grpc.InTapHandle(admitUser)
}

// usersListener checks the user of each connection that it accepts.
type usersListener struct {
	net.Listener
	users  Users
	server string
	// refused is a semaphore with one element for each refused connection that is still open.
	refused chan struct{}
}

func (l *usersListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		denial := l.users.CheckCaller(conn, l.server)
		if denial == nil {
			return conn, nil
		}
		select {
		case l.refused <- struct{}{}:
			time.AfterFunc(refusedTime, func() {
				_ = conn.Close()
				<-l.refused
			})
			return refusedConn{conn, denial}, nil
		default:
			_ = conn.Close()
		}
	}
}

// refusedConn passes its denial to admitUser inside its remote address, which is all that a gRPC call can see of its
// connection.
type refusedConn struct {
	net.Conn
	denial error
}

type refusedAddr struct {
	net.Addr
	denial error
}

func (c refusedConn) RemoteAddr() net.Addr { return refusedAddr{c.Conn.RemoteAddr(), c.denial} }

// admitUser fails each call on a refused connection, before gRPC reads the call's first message.
func admitUser(ctx context.Context, _ *tap.Info) (context.Context, error) {
	caller, _ := peer.FromContext(ctx)
	if from, refused := caller.Addr.(refusedAddr); refused {
		return nil, status.Error(codes.PermissionDenied, from.denial.Error())
	}
	return ctx, nil
}
