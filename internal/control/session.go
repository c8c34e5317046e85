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

	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/proto"
)

// Session is an open session, before and after it has a data path.
type Session struct {
	Info      *proto.Opened
	Secret    transport.Secret
	Timeout   time.Duration
	LocalAddr netip.Addr
	Node      proto.NodeClient
	// Alive ends with the session, and its cause says why.
	Alive context.Context
	End   context.CancelCauseFunc

	channel   *channel
	stream    proto.Node_SessionClient
	responses chan *proto.SessionResponse
	receiving sync.WaitGroup

	opened time.Time
	// leaseEnd is a duration since opened.
	leaseEnd atomic.Int64
}

// Open starts a session with the node at address, a HOST:PORT. ctx bounds only the start.
func Open(caller context.Context, address string) (*Session, error) {
	ctx, cancel := context.WithTimeout(caller, openTime)
	defer cancel()
	c, err := dial(ctx, address)
	if err != nil {
		return nil, err
	}
	s := &Session{
		channel: c, Node: proto.NewNodeClient(c), responses: make(chan *proto.SessionResponse, 1),
		LocalAddr: c.socket.LocalAddr().(*net.TCPAddr).AddrPort().Addr(),
	}
	s.Alive, s.End = context.WithCancelCause(context.Background())
	if err := s.open(ctx); err != nil {
		s.Close()
		if ctx.Err() != nil {
			err = cmp.Or(caller.Err(), fmt.Errorf("no answer in %v", openTime))
		}
		return nil, fmt.Errorf("open a session with %s: %w", address, err)
	}
	return s, nil
}

func (s *Session) open(ctx context.Context) (err error) {
	stop := context.AfterFunc(ctx, func() { s.End(ctx.Err()) })
	defer stop()
	if s.stream, err = s.Node.Session(s.Alive); err != nil {
		return plain(err)
	}
	s.receiving.Go(s.receive)
	s.opened = time.Now()
	response, err := s.ask(ctx, &proto.SessionRequest{Request: &proto.SessionRequest_Open{Open: &proto.Open{WireVersion: wire.Version}}})
	if err != nil {
		return err
	}
	s.Info = response.GetOpened()
	s.Timeout = time.Duration(s.Info.GetTimeoutNanos())
	size := s.Info.GetLayout().GetSize()
	if copy(s.Secret[:], s.Info.GetSecret()) != len(s.Secret) || s.Timeout <= 0 || size < memory.PageSize || size > memory.MaxSize {
		return errors.New("the answer is not that of a remotedram node")
	}
	s.leaseEnd.Store(s.Info.GetLease().GetNanos())
	return nil
}

// receive reads all the time, so that the node's end shows at once.
func (s *Session) receive() {
	for {
		response, err := s.stream.Recv()
		if err != nil {
			s.End(plain(err))
			return
		}
		select {
		case s.responses <- response:
		default:
			s.End(errors.New("the node answered a request that was not made"))
			return
		}
	}
}

// ask is for one goroutine at a time. After an error the session is of no more use.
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

// Leased reports whether a one-sided read that has just completed counts.
func (s *Session) Leased() bool { return int64(time.Since(s.opened)) < s.leaseEnd.Load() }

// Keep renews the lease until the session ends, and passes on the index's size.
func (s *Session) Keep(learn func(segments uint64)) {
	interval := max(time.Duration(s.Info.GetLease().GetNanos())/4, time.Millisecond)
	renew := &proto.SessionRequest{Request: &proto.SessionRequest_Renew{Renew: &proto.Renew{}}}
	silence := time.AfterFunc(s.Timeout, func() { s.End(fmt.Errorf("the node was silent for %v", s.Timeout)) })
	defer silence.Stop()
	for sent := time.Duration(0); ; {
		select {
		case <-time.After(sent + interval - time.Since(s.opened)):
		case <-s.Alive.Done():
			return
		}
		// The lease runs from before the request, so no delay can lengthen it.
		sent = time.Since(s.opened)
		response, err := s.ask(s.Alive, renew)
		if err != nil {
			return
		}
		silence.Reset(s.Timeout)
		s.leaseEnd.Store(int64(sent) + response.GetLease().GetNanos())
		learn(response.GetLease().GetIndexSegments())
	}
}

// Close ends the session.
func (s *Session) Close() {
	s.End(transport.ErrShutDown)
	s.channel.close()
	s.receiving.Wait()
}
