package session

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/access"
	"github.com/remotedram/remotedram/internal/parse"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// Hooks must not block. Either may be nil.
type Hooks struct {
	Connected func(partition.NodeID, Path)
	// Heard is given each lease of any session, and nil while a node is slow to renew one or to connect.
	Heard func(*proto.Lease)
}

// Dialer is what the sessions of one client share: its options and its registered memory.
type Dialer struct {
	transport string
	devices   []string
	hooks     Hooks
	fabric    *ucx.Fabric
	frames    atomic.Uint64
	// users counts the dialer itself and its sessions, and closes the fabric after the last.
	users refCount

	alive context.Context
	stop  context.CancelCauseFunc
	// mu keeps background from starting anew once Close waits for it.
	mu         sync.Mutex
	background sync.WaitGroup
	closeOnce  sync.Once
}

// NewDialer checks the options. An empty transport is "auto".
func NewDialer(id *access.Identity, transport string, devices []string, hooks Hooks) (*Dialer, error) {
	transport, err := parse.Transport(transport)
	if err != nil {
		return nil, err
	}
	if id.RequireEncryption {
		if transport != pathAuto && transport != pathGRPC || ucx.NamesDevices(devices) {
			return nil, errors.New("encryption is required, which only the grpc transport has; name no other, and no RDMA device")
		}
		transport = pathGRPC
	}
	d := &Dialer{transport: transport, devices: devices, hooks: hooks}
	if !ucx.Built && (d.transport == pathUCX || ucx.NamesDevices(devices)) {
		return nil, ucx.ErrNotBuilt
	}
	selected, err := ucx.SelectDevices(devices)
	if err != nil {
		return nil, err
	}
	d.fabric = ucx.NewFabric(selected)
	d.users.init(d.fabric.Close)
	d.alive, d.stop = context.WithCancelCause(access.With(context.Background(), id))
	return d, nil
}

func (d *Dialer) heard(lease *proto.Lease) {
	if d.hooks.Heard != nil {
		d.hooks.Heard(lease)
	}
}

// Counts returns what the sessions have done over RDMA, and how many frames they have sent.
func (d *Dialer) Counts() (_ ucx.Counts, frames uint64) { return d.fabric.Counts(), d.frames.Load() }

// Register lets every session's transfers use memory in place, until unregister.
func (d *Dialer) Register(memory []byte) (unregister func(), err error) {
	if !d.users.acquire() {
		return nil, kvstore.ErrClosed
	}
	defer d.users.release()
	if len(memory) == 0 {
		return func() {}, nil
	}
	return d.fabric.Register(memory)
}

// Close ends all sessions. What a user still retains stays mapped until it is released.
func (d *Dialer) Close() {
	d.closeOnce.Do(func() {
		d.mu.Lock()
		d.stop(kvstore.ErrClosed)
		d.mu.Unlock()
		d.background.Wait()
		d.users.retire()
	})
}

// Keeper has a session with one incarnation of a node, and makes a new one when that is lost.
type Keeper struct {
	dialer  *Dialer
	id      partition.NodeID
	address string
	// alias is tried before address, if it is set.
	alias  string
	alive  context.Context
	retire context.CancelCauseFunc

	current atomic.Pointer[Session]
	// attempt is the try at a session that is under way, if any. The dialer's mu guards it.
	attempt *attempt
}

// attempt is one try at a new session. All waiting calls share it and it outlives
// them, so calls whose deadlines are shorter than a connect still get one in the end.
type attempt struct {
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// Keeper returns one that connects at its first use. alias, if not empty, is where the node
// was once found instead, as through a tunnel or a load balancer.
func (d *Dialer) Keeper(id partition.NodeID, address, alias string) *Keeper {
	k := &Keeper{dialer: d, id: id, address: address, alias: alias}
	k.alive, k.retire = context.WithCancelCause(d.alive)
	return k
}

// Retire ends the keeper and its session. Calls under way fail as if the connection were lost.
func (k *Keeper) Retire() { k.retire(fmt.Errorf("the node at %s is no longer in use", k.address)) }

// Path returns that of the live session, if there is one.
func (k *Keeper) Path() (Path, bool) {
	if s := k.current.Load(); s != nil && s.Control.Alive.Err() == nil {
		return s.Path, true
	}
	return Path{}, false
}

// slowConnect is how often a wait for a session is reported.
const slowConnect = 200 * time.Millisecond

// Session returns a live session, which the caller must release. It tries once to connect.
func (k *Keeper) Session(ctx context.Context) (*Session, error) {
	if s := k.current.Load(); s.acquire() {
		return s, nil
	}
	a := k.reconnect()
	for waiting := true; waiting; {
		select {
		case <-a.done:
			waiting = false
		case <-time.After(slowConnect):
			k.dialer.heard(nil)
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: the node at %s did not answer: %w", kvstore.ErrUnavailable, k.address, ctx.Err())
		}
	}
	switch s := k.current.Load(); {
	case s.acquire():
		return s, nil
	case k.dialer.alive.Err() != nil:
		return nil, kvstore.ErrClosed
	case errors.Is(a.err, kvstore.ErrDenied), errors.Is(a.err, kvstore.ErrFull):
		return nil, a.err
	case a.err != nil:
		return nil, &lostError{a.err}
	default:
		return nil, &lostError{errors.New("the session ended at once")}
	}
}

// reconnect returns the attempt that is under way, and starts one if none is.
func (k *Keeper) reconnect() *attempt {
	d := k.dialer
	d.mu.Lock()
	defer d.mu.Unlock()
	if k.attempt != nil {
		return k.attempt
	}
	a := &attempt{done: make(chan struct{}), err: context.Cause(k.alive)}
	if _, live := k.Path(); live || a.err != nil {
		close(a.done)
		return a
	}
	k.attempt = a
	d.background.Go(func() {
		defer close(a.done)
		var s *Session
		if k.alias != "" && k.alias != k.address {
			s, a.err = k.connect(k.alive, k.alias)
		}
		if s == nil {
			s, a.err = k.connect(k.alive, k.address)
		}
		if a.err == nil {
			if k.current.Store(s); d.hooks.Connected != nil {
				d.hooks.Connected(k.id, s.Path)
			}
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		k.attempt = nil
	})
	return a
}
