package server

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/shm"
)

// session is one client's connection. It has at most one link.
type session struct {
	secret transport.Secret
	peer   string
	// alive ends with the session, and its cause says why.
	alive    context.Context
	end      context.CancelCauseFunc
	attached atomic.Bool
}

func (n *Node) openSession(peer string) (*session, error) {
	s := &session{peer: peer}
	_, _ = rand.Read(s.secret[:]) // never fails
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.sessions)+int(n.unfenced.Load()) >= maxSessions {
		return nil, fmt.Errorf("the node has reached its limit of %d sessions", maxSessions)
	}
	s.alive, s.end = context.WithCancelCause(n.alive)
	n.sessions[s.secret] = s
	return s, nil
}

func (n *Node) closeSession(s *session) {
	n.mu.Lock()
	delete(n.sessions, s.secret)
	n.mu.Unlock()
	if cause := context.Cause(s.alive); !errors.Is(cause, transport.ErrPeerGone) && n.alive.Err() == nil {
		n.config.Logger.Warn("session ended", "client", s.peer, "reason", cause)
	}
}

// claim returns the session of this secret, unless it has a link already.
func (n *Node) claim(secret transport.Secret) *session {
	n.mu.Lock()
	defer n.mu.Unlock()
	if s := n.sessions[secret]; s != nil && !s.attached.Swap(true) {
		return s
	}
	return nil
}

// serve answers a session's requests, and then frees what it held. mapped says
// that only the client can fence the link.
func (n *Node) serve(s *session, link transport.Link, mapped bool) {
	h := &handler{node: n, mapped: mapped, holds: map[uint64]*hold{}}
	s.end(link.Serve(s.alive, h.handle))

	loans := h.loans()
	n.unfenced.Add(1)
	n.quarantined.Add(loans.bytes)
	link.Fence(n.alive, func(handle uint64) {
		if l := h.holds[handle]; l != nil {
			freed := loans.remove(l)
			h.release(handle)
			n.quarantined.Add(-freed)
		}
	})
	// A closing node has not waited for the fence, and its clients keep their views.
	if n.alive.Err() == nil {
		h.releaseAll()
	}
	n.quarantined.Add(-loans.bytes)
	n.unfenced.Add(-1)
}

func (n *Node) acceptShm() {
	greeting := make(chan struct{}, maxSessions)
	for n.alive.Err() == nil {
		socket, err := n.shmListener.AcceptUnix()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors, or closing
			continue
		}
		select {
		case greeting <- struct{}{}:
		default:
			_ = socket.Close()
			continue
		}
		n.background.Go(func() {
			stop := context.AfterFunc(n.alive, func() { _ = socket.Close() })
			link, secret, err := shm.Greet(socket, n.space.FD, n.config.SessionTimeout)
			stop()
			<-greeting
			if err == nil {
				if s := n.claim(secret); s != nil {
					n.serve(s, link, true)
				}
			}
			_ = socket.Close()
		})
	}
}

func addressOf(addr net.Addr) netip.Addr {
	tcp, _ := addr.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}
