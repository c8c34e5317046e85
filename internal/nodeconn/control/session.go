package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/proto"
)

// Session is the gRPC side of a session with a node. Its owner opens it, attaches a data path, and then runs KeepAlive
// until it ends. The exported fields do not change after Open.
type Session struct {
	// Info is the node's answer to the handshake: its layout, the paths that it offers and the first lease.
	Info *proto.Opened
	// Protocol is the version of all that the session and its path send.
	Protocol compat.Version
	// Secret lets a data path prove that it belongs to this session.
	Secret transport.Secret
	// Timeout is how long either side may be silent before the other ends the session.
	Timeout time.Duration
	// Address is the one that was dialed, and LocalAddr is this end of that connection.
	Address   string
	LocalAddr netip.Addr
	Node      proto.NodeClient
	// Encrypted is whether Node has TLS, and so do the tcp and grpc paths.
	Encrypted bool
	// Alive ends with the session, and its cause says why.
	Alive context.Context
	End   context.CancelCauseFunc

	// The stream has one request under way at a time. The goroutine of receive passes its response to responses.
	channel   *Channel
	stream    proto.Node_SessionClient
	responses chan *proto.SessionResponse
	receiving sync.WaitGroup

	// opened is the reading of [clock.Now] from which the session's times count.
	opened time.Duration
	lease  atomic.Pointer[Lease]
	// used is set by a call, and cleared by a renewal. The call that sets it also signals wake, in case the session is idle.
	used atomic.Bool
	wake chan struct{}
}

// Open starts a session with the node at address, a HOST:PORT. ctx bounds only the start.
func Open(caller context.Context, address string) (*Session, error) {
	ctx, cancel := context.WithTimeout(caller, openTimeout)
	defer cancel()
	c, err := Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	s := &Session{
		channel: c, Node: proto.NewNodeClient(c), responses: make(chan *proto.SessionResponse, 1), wake: make(chan struct{}, 1),
		Address: address, LocalAddr: c.socket.LocalAddr().(*net.TCPAddr).AddrPort().Addr(), Encrypted: c.socket.Encrypted,
	}
	s.Alive, s.End = context.WithCancelCause(context.Background())
	if err := s.open(ctx); err != nil {
		s.Close()
		if ctx.Err() != nil {
			err = cmp.Or(caller.Err(), fmt.Errorf("no answer in %v", openTimeout))
		}
		return nil, fmt.Errorf("open a session with %s: %w", address, err)
	}
	return s, nil
}

// open makes the handshake, and checks the answer.
func (s *Session) open(ctx context.Context) (err error) {
	stop := context.AfterFunc(ctx, func() { s.End(ctx.Err()) })
	defer stop()
	s.stream, err = s.Node.Session(s.Alive)
	if err != nil {
		return PlainError(err)
	}
	s.receiving.Go(s.receive)
	s.opened = clock.Now()
	open := &proto.Open{ProtocolMin: uint32(compat.Min), ProtocolMax: uint32(compat.Max)}
	response, err := s.ask(ctx, &proto.SessionRequest{Request: &proto.SessionRequest_Open{Open: open}})
	if err != nil {
		return err
	}
	s.Info = response.GetOpened()
	s.Protocol = compat.Version(s.Info.GetProtocol())
	s.Timeout = time.Duration(s.Info.GetTimeoutNanos())
	size := s.Info.GetLayout().GetSize()
	copied := copy(s.Secret[:], s.Info.GetSecret())
	if copied != len(s.Secret) || s.Timeout <= 0 || size < memory.PageSize || size > memory.MaxSize || !compat.Own().Has(s.Protocol) {
		return errors.New("the answer is not that of a remotedram node")
	}
	s.lease.Store(new(Lease).Next(s.Info.GetLease(), 0))
	return nil
}

var errUnasked = errors.New("the node answered a request that was not made")

// receive reads the stream all the time, so that the session ends at once if the node does.
func (s *Session) receive() {
	for {
		response, err := s.stream.Recv()
		if err != nil {
			s.End(PlainError(err))
			return
		}
		select {
		case s.responses <- response:
		default:
			s.End(errUnasked)
			return
		}
	}
}

// ask sends a request and waits for its response. It is for one goroutine at a time, before KeepAlive starts. After an
// error the session is of no more use.
func (s *Session) ask(ctx context.Context, request *proto.SessionRequest) (*proto.SessionResponse, error) {
	_ = s.stream.Send(request) // Recv reports the reason for a failure
	select {
	case response := <-s.responses:
		return response, nil
	case <-s.Alive.Done():
		return nil, context.Cause(s.Alive)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// AttachUCX trades worker addresses with the node.
func (s *Session) AttachUCX(ctx context.Context, request *proto.AttachUCX) (*proto.AttachedUCX, error) {
	response, err := s.ask(ctx, &proto.SessionRequest{Request: &proto.SessionRequest_AttachUcx{AttachUcx: request}})
	return response.GetAttachedUcx(), err
}

// Close ends the session.
func (s *Session) Close() {
	s.End(transport.ErrShutDown)
	s.channel.Close()
	s.receiving.Wait()
}
