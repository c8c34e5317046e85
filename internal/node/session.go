package node

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/tcp"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// session is what the node knows of one caller, which is a client or another node. It lasts as long as the caller's Session
// stream. The caller presents its secret to add one link, which carries its frames, and one stream of watches.
type session struct {
	secret transport.Secret
	// peer is the caller's address.
	peer     string
	grant    *auth.Grant
	counters *monitor.Counters
	// protocol is set by the handshake, before the caller learns the secret. It never changes after that.
	protocol compat.Version
	// alive ends with the session, and its cause says why. Any goroutine may call end.
	alive context.Context
	end   context.CancelCauseFunc

	hasLink, hasWatches atomic.Bool
	// process is set if the link is shared memory, which only the client itself can fence.
	process atomic.Pointer[unix.Ucred]
	// tcpLink is set if the link is on the tcp path, to which the client may add bulk connections.
	tcpLink atomic.Pointer[tcp.Link]
	// heldBytes is the size of its pins and reservations.
	heldBytes atomic.Int64
	// refund gives back what the budget has charged for the session before its path was known. It may be repeated.
	refund func()
}

// refuse counts and logs that the session has been refused something. It returns err.
func (s *session) refuse(r monitor.Reason, err error) error { return s.counters.Refuse(r, s.peer, err) }

// maxNodeSessions allows a session for each worker of each node of the largest cluster, and as many for the nodes' gateways.
const maxNodeSessions = 2 * ucx.MaxWorkers * clustermap.MaxMembers

// sessionTable has a node's sessions, and bounds their number.
type sessionTable struct {
	maxClients int
	budget     *budget
	// quarantinedBytes is the size of the unfenced sessions' pins and reservations.
	quarantinedBytes atomic.Int64

	// mu guards the fields below.
	mu       sync.Mutex
	bySecret map[transport.Secret]*session
	// nodes counts the sessions in bySecret that nodes have opened.
	nodes int
	// unfenced has the sessions that have ended, but whose clients may still touch the node's memory.
	unfenced map[*session]bool
}

func newSessionTable(maxClients int, b *budget) *sessionTable {
	return &sessionTable{maxClients: maxClients, budget: b, bySecret: map[transport.Secret]*session{}, unfenced: map[*session]bool{}}
}

// add gives a new session its secret and enters it, unless that would pass a limit. Nodes are counted apart from clients, so
// that no crowd of clients can stop replication.
func (t *sessionTable) add(s *session) (err error) {
	_, _ = rand.Read(s.secret[:]) // It never fails.
	t.mu.Lock()
	defer t.mu.Unlock()
	// An unfenced session still has its descriptors and its memory, so it takes a client's place.
	limit, taken := t.maxClients, len(t.bySecret)-t.nodes+len(t.unfenced)
	if s.grant.Role == auth.Node {
		limit, taken = maxNodeSessions, t.nodes
	}
	if taken >= limit {
		return fmt.Errorf("%w: it has reached its limit of %d sessions; see --max-sessions", kvstore.ErrFull, limit)
	}
	if s.grant.Role == auth.Node {
		s.refund = func() {}
		t.nodes++
	} else {
		s.refund, err = t.budget.charge(t.budget.costliest)
	}
	if err == nil {
		t.bySecret[s.secret] = s
	}
	return err
}

// setProtocol records what the handshake has agreed on. The lock makes that visible to whoever finds the session later.
func (t *sessionTable) setProtocol(s *session, v compat.Version) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.protocol = v
}

// remove forgets a session that has ended. Its link may still be waiting for its fence.
func (t *sessionTable) remove(s *session) {
	s.refund()
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.bySecret, s.secret)
	if s.grant.Role == auth.Node {
		t.nodes--
	}
}

// find returns the session with this secret, or nil.
func (t *sessionTable) find(secret transport.Secret) *session {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.bySecret[secret]
}

// attach returns the session with this secret, for the caller to give it a link. It does so only once for each session, and
// otherwise returns nil.
func (t *sessionTable) attach(secret transport.Secret) *session {
	if s := t.find(secret); s != nil && s.hasLink.CompareAndSwap(false, true) {
		return s
	}
	return nil
}

// quarantine counts a session that has ended as unfenced, and its memory as quarantined, until done is called.
func (t *sessionTable) quarantine(s *session) (done func(bytesLeft int64)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unfenced[s] = true
	t.quarantinedBytes.Add(s.heldBytes.Load())
	return func(bytesLeft int64) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.quarantinedBytes.Add(-bytesLeft)
		delete(t.unfenced, s)
	}
}

// status returns the number of open sessions. It also describes those sessions that have pins or reservations: the ones that
// are live, and the ones that wait for their fence.
func (t *sessionTable) status() (open int, live, quarantined []*proto.Holder) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for s := range t.unfenced {
		quarantined = s.appendHolder(quarantined, true)
	}
	for _, s := range t.bySecret {
		if !t.unfenced[s] {
			live = s.appendHolder(live, false)
		}
	}
	return len(t.bySecret), live, quarantined
}

// appendHolder adds a description of the session to a list, if the session has pins or reservations.
func (s *session) appendHolder(list []*proto.Holder, quarantined bool) []*proto.Holder {
	held, process := s.heldBytes.Load(), cmp.Or(s.process.Load(), new(unix.Ucred))
	if held == 0 {
		return list
	}
	return append(list, &proto.Holder{
		Client: s.peer, Token: s.grant.Name, Pid: uint32(process.Pid), Uid: process.Uid, HeldBytes: uint64(held), Quarantined: quarantined,
	})
}

// serveLink answers the frames on a session's link until the session ends. It then frees the session's pins and reservations,
// but only once the link is fenced, since until then the client may still read or write them. That can take any time: a
// stopped process with shared memory is fenced only when it resumes or dies.
func (n *Node) serveLink(s *session, link transport.Link) {
	// The path is known now, so its own cost replaces that of the most expensive one.
	if s.grant.Role != auth.Node {
		refund := n.budget.chargeLink(link)
		defer refund()
	}
	s.refund()
	h := newHandler(n, s)
	s.end(link.Serve(s.alive, h))
	handles := h.detachHandles()

	endQuarantine := n.sessions.quarantine(s)
	// While the node waits for the fence, the client may still give back single handles.
	link.Fence(n.alive, func(handle uint64) {
		before := s.heldBytes.Load()
		handles.release(handle)
		n.sessions.quarantinedBytes.Add(s.heldBytes.Load() - before)
	})
	left := s.heldBytes.Load()
	// A closing node has not waited for the fence, and its clients keep their views.
	if n.alive.Err() == nil {
		handles.releaseAll()
	}
	endQuarantine(left)
}
