package node

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// session is one client's connection. It has at most one link.
type session struct {
	secret transport.Secret
	peer   string
	grant  *auth.Grant
	// alive ends with the session, and its cause says why.
	alive context.Context
	end   context.CancelCauseFunc
	// It can have one link, and one stream of watches.
	attached, watched atomic.Bool
	// process is set if the link is shared memory, which only the client can fence.
	process atomic.Pointer[unix.Ucred]
	// held is the bytes that it has on loan.
	held atomic.Int64
	// unreserve gives back the share of the budget that a client's session has until it gets a link.
	unreserve func()
}

func (n *Node) openSession(peer string, grant *auth.Grant) (*session, error) {
	s := &session{peer: peer, grant: grant, unreserve: func() {}}
	_, _ = rand.Read(s.secret[:]) // never fails
	n.mu.Lock()
	defer n.mu.Unlock()
	// Nodes count apart, so that no crowd of clients can stop replication.
	limit, taken := n.config.MaxSessions, len(n.sessions)-n.nodeSessions+len(n.unfenced)
	if grant.Role == auth.Node {
		limit, taken = maxNodeSessions, n.nodeSessions
	}
	if taken >= limit {
		return nil, fmt.Errorf("%w: it has reached its limit of %d sessions; see --max-sessions", kvstore.ErrFull, limit)
	}
	if grant.Role == auth.Node {
		n.nodeSessions++
	} else {
		refund, err := n.charge(n.budget.dearest)
		if err != nil {
			return nil, err
		}
		s.unreserve = refund
	}
	s.alive, s.end = context.WithCancelCause(n.alive)
	n.sessions[s.secret] = s
	return s, nil
}

func (n *Node) closeSession(s *session) {
	s.unreserve()
	n.mu.Lock()
	if delete(n.sessions, s.secret); s.grant.Role == auth.Node {
		n.nodeSessions--
	}
	n.mu.Unlock()
	// A revocation also ends the stream of the grpc path, which its link takes for a client that has left.
	cause := cmp.Or(s.grant.Revoked(), context.Cause(s.alive))
	if !errors.Is(cause, transport.ErrPeerGone) && n.alive.Err() == nil {
		n.config.Logger.Warn("session ended", "client", s.peer, "token", s.grant.Name, "reason", cause)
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

// serve answers a session's requests, and then frees what it held.
func (n *Node) serve(s *session, link transport.Link) {
	if s.grant.Role != auth.Node {
		refund := n.clients.add(n.budget.costOf(link))
		defer refund()
	}
	s.unreserve()
	h := newHandler(n, s)
	s.end(link.Serve(s.alive, h.handle))

	h.slow.Wait()
	h.forgetCommits()
	n.mu.Lock()
	n.unfenced[s] = true
	n.mu.Unlock()
	n.quarantined.Add(s.held.Load())
	link.Fence(n.alive, func(handle uint64) {
		before := s.held.Load()
		h.release(handle)
		n.quarantined.Add(s.held.Load() - before)
	})
	left := s.held.Load()
	// A closing node has not waited for the fence, and its clients keep their views.
	if n.alive.Err() == nil {
		h.releaseAll()
	}
	n.quarantined.Add(-left)
	n.mu.Lock()
	delete(n.unfenced, s)
	n.mu.Unlock()
}

func (n *Node) acceptShm() {
	for n.alive.Err() == nil {
		socket, err := n.shmListener.AcceptUnix()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors, or closing
			continue
		}
		seat := n.lobby.enter(n.alive, socket)
		if seat == nil {
			return
		}
		n.background.Go(func() {
			stop := context.AfterFunc(n.alive, func() { _ = socket.Close() })
			link, secret, err := shm.Accept(socket, n.space.FD, n.config.SessionTimeout)
			stop()
			seat.release()
			if err == nil {
				n.serveShm(socket, link, secret)
			}
			_ = socket.Close()
		})
	}
}

func (n *Node) serveShm(socket *net.UnixConn, link *shm.Link, secret transport.Secret) {
	process, err := shm.Peer(socket)
	s := n.claim(secret)
	switch {
	case s == nil || err != nil || n.withheld(s.grant) != "":
	case !n.config.ShmUsers.Has(process.Uid):
		_ = n.refuse(refusedAccess, s.peer, fmt.Errorf("user %d gets no shared memory; see --shm-users", process.Uid))
		link.Refuse()
	default:
		s.process.Store(process)
		n.serve(s, link)
	}
}

// maxHolders bounds those in a status.
const maxHolders = 16

// holders returns the sessions and TensorStore's calls that hold the most, quarantined ones first.
func (n *Node) holders() (all []*proto.Holder) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, quarantined := range []bool{true, false} {
		sessions, first := maps.Values(n.sessions), len(all)
		if quarantined {
			sessions = maps.Keys(n.unfenced)
		}
		for s := range sessions {
			if held := s.held.Load(); held > 0 && n.unfenced[s] == quarantined {
				process := cmp.Or(s.process.Load(), new(unix.Ucred))
				all = append(all, &proto.Holder{Client: s.peer, Token: s.grant.Name, Pid: uint32(process.Pid), Uid: process.Uid, HeldBytes: uint64(held), Quarantined: quarantined})
			}
		}
		for c, held := range n.guard.holding.Range {
			if c := c.(*call); !quarantined {
				all = append(all, &proto.Holder{Client: c.from.String(), Token: c.grant.Name, HeldBytes: uint64(held.(int64))})
			}
		}
		slices.SortFunc(all[first:], func(a, b *proto.Holder) int { return cmp.Compare(b.GetHeldBytes(), a.GetHeldBytes()) })
	}
	return all[:min(len(all), maxHolders)]
}

func addressOf(addr net.Addr) netip.Addr {
	tcp, _ := addr.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}
