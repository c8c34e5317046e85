package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const (
	// maxLinkCalls is below the 256 streams that a node allows on one connection, so that a probe never has to wait for one.
	maxLinkCalls = 200
	// linkDialTimeout bounds connecting to one node.
	linkDialTimeout = 3 * time.Second
	// probeInterval is how often a link with calls under way checks that its node still answers.
	probeInterval = time.Second
	// linkIdleProbes is for how many intervals a link is kept without a call.
	linkIdleProbes = 5
)

// linkPool has a client's connections to the stable service. It usually has one, to a node that it has picked at random, so that
// many clients spread over the nodes. It connects again once that node fails a call, or the connection has too many calls.
type linkPool struct {
	// alive ends when the client is closed, and carries its identity.
	alive context.Context
	seeds []string
	// turn is a lock that can be waited for in a select. It is full while a call connects, and guards untried.
	turn chan struct{}
	// untried has the addresses that are left to try since the last connect that worked.
	untried []string

	mu    sync.Mutex // guards links, and the fields of each link that say so
	links []*link
	// watching has the goroutine of each link.
	watching sync.WaitGroup
}

// link is one connection to the stable service.
type link struct {
	proto.StoreClient
	pool    *linkPool
	address string
	channel *control.Channel
	// node is what the node said of itself when the link was made. A channel never reconnects, so the incarnation stays the same.
	node *proto.NodesResponse
	// wasSilent is set if the link was closed because its node had stopped answering.
	wasSilent atomic.Bool

	// The pool's mu guards these. A retired link gets no new calls, and idle counts the probe intervals since its last one.
	calls, idle int
	retired     bool
}

// acquire returns a link for one call, which the caller must release. It connects to one of the addresses, or to a seed, if it must.
func (p *linkPool) acquire(ctx context.Context, addresses []string) (*link, error) {
	l := p.acquireOpen()
	if l != nil {
		return l, nil
	}
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	l = p.acquireOpen()
	if l != nil {
		return l, nil
	}
	if len(p.untried) == 0 {
		p.untried = slices.Concat(addresses, p.seeds)
		rand.Shuffle(len(addresses), func(i, j int) { p.untried[i], p.untried[j] = p.untried[j], p.untried[i] })
	}
	address := p.untried[0]
	p.untried = p.untried[1:]
	l, err := p.connect(ctx, address)
	if err == nil {
		p.untried = nil
	}
	return l, err
}

// acquireOpen is acquire without connecting. It returns nil if no link can take a call.
func (p *linkPool) acquireOpen() *link {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.links {
		if !l.retired && l.calls < maxLinkCalls {
			l.calls, l.idle = l.calls+1, 0
			return l
		}
	}
	return nil
}

// connect adds a link that has one call.
func (p *linkPool) connect(ctx context.Context, address string) (*link, error) {
	dialing, cancel := context.WithTimeout(p.alive, linkDialTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	channel, node, err := dialStable(dialing, address)
	if errors.Is(err, kvstore.ErrDenied) {
		return nil, err
	} else if err != nil {
		return nil, &passingError{error: fmt.Errorf("%w: %s", kvstore.ErrUnavailable, err.Error())}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive.Err() != nil {
		channel.Close()
		return nil, kvstore.ErrClosed
	}
	l := &link{StoreClient: proto.NewStoreClient(channel), pool: p, address: address, channel: channel, node: node, calls: 1}
	p.links = append(p.links, l)
	p.watching.Go(l.watch)
	return l, nil
}

// dialStable connects to a node, and asks it who it is.
func dialStable(ctx context.Context, address string) (*control.Channel, *proto.NodesResponse, error) {
	channel, err := control.Dial(ctx, address)
	if err != nil {
		return nil, nil, err
	}
	node, err := proto.NewStoreClient(channel).Nodes(ctx, &proto.NodesRequest{})
	if err != nil {
		channel.Close()
		return nil, nil, control.PlainError(err)
	}
	node.Nodes = nil // The follower has those.
	return channel, node, nil
}

// closeTo closes the links to nodes that are down, so that their calls need not wait for a probe to fail.
func (p *linkPool) closeTo(addresses []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.links {
		if slices.Contains(addresses, l.address) {
			l.retired = true
			l.channel.Close()
		}
	}
}

// wait returns once all links are closed. alive must have ended.
func (p *linkPool) wait() {
	// Any connect that takes the lock after this sees the end of alive, and starts no goroutine.
	p.mu.Lock()
	open := len(p.links)
	p.mu.Unlock()
	if open > 0 {
		p.watching.Wait()
	}
}

// retain adds a call to a link that the caller has acquired.
func (l *link) retain() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.calls++
}

// release ends a call. The last call of a retired link closes it.
func (l *link) release() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.calls--
	if l.retired && l.calls == 0 {
		l.channel.Close()
	}
}

// retireIfFailed sends later calls to another node, if err is a [passingError]. The calls under way go on, since closing the
// link would leave the writes among them with unknown outcomes.
func (l *link) retireIfFailed(err error) {
	_, mayPass := errors.AsType[*passingError](err)
	if !mayPass {
		return
	}
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.retired = true
}

// watch closes the link once it is no longer needed, its node is silent for routeTimeout, or the client is closed.
func (l *link) watch() {
	p := l.pool
	for retry.Sleep(p.alive, probeInterval) == nil {
		hasCalls, isSpent := l.tick()
		if isSpent || hasCalls && l.isSilent() {
			break
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	l.channel.Close()
	p.links = slices.DeleteFunc(p.links, func(other *link) bool { return other == l })
}

// tick counts one probe interval. A link that is spent has no calls, and will get none.
func (l *link) tick() (hasCalls, isSpent bool) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	if l.calls > 0 {
		return true, false
	}
	l.idle++
	l.retired = l.retired || l.idle > linkIdleProbes
	return false, l.retired
}

// isSilent probes the node. Even a refusal shows that it still answers.
func (l *link) isSilent() bool {
	ctx, cancel := context.WithTimeout(l.pool.alive, routeTimeout)
	defer cancel()
	_, err := l.Nodes(ctx, &proto.NodesRequest{})
	l.wasSilent.Store(status.Code(err) == codes.DeadlineExceeded)
	return l.wasSilent.Load()
}
