package nodeconn

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// Hooks tell a Dialer's owner what its sessions learn. They run on the sessions' goroutines, and must not block. Either
// may be nil.
type Hooks struct {
	// OnConnect is given the node and the path of each new session.
	OnConnect func(clustermap.NodeID, Path)
	// OnLease is given each lease of any session, and nil while a node is slow to renew one or to connect.
	OnLease func(*proto.Lease)
}

// Dialer is what the sessions of one caller share: its options and its registered memory. It is safe for concurrent use.
type Dialer struct {
	identity *auth.Identity
	// transport is the name of the only path to try, or "auto". choices are the UCX transports to try, best first.
	transport string
	ucx       ucx.Preference
	choices   []ucx.Choice
	hooks     Hooks
	// idleTimeout is that of [Dialer.CloseIdleSessions], or 0.
	idleTimeout time.Duration
	fabric      *ucx.Fabric
	// frames counts the frames that all sessions have sent.
	frames atomic.Uint64
	// stagingOnce registers the host buffers through which devices' bytes are staged.
	stagingOnce sync.Once
	// users counts the dialer itself and its sessions, and closes the fabric after the last.
	users refCount

	// alive ends at Close. It carries the caller's identity, and is the parent of every Conn's context.
	alive     context.Context
	stop      context.CancelCauseFunc
	closeOnce sync.Once

	// mu guards the connecting field of every Conn. It is also held to end alive and to start a connect, so that no
	// connect joins background once Close waits for it.
	mu sync.Mutex
	// background has the goroutines that connect, and those that keep sessions alive.
	background sync.WaitGroup
}

// NewDialer checks the options, and returns a dialer whose sessions have the identity id. An empty transport is "auto".
func NewDialer(id *auth.Identity, transport string, preference ucx.Preference, hooks Hooks) (*Dialer, error) {
	transport, err := parse.Transport(transport)
	if err := cmp.Or(err, preference.Check()); err != nil {
		return nil, err
	}
	if id.RequireEncryption && (transport == pathShm || transport == pathUCX || preference.DemandsRDMA()) {
		return nil, errors.New("encryption is required, which only the tcp and grpc transports have; name no other, and no RDMA device")
	}
	d := &Dialer{identity: id, transport: transport, ucx: preference, hooks: hooks}
	if !ucx.Built && (d.transport == pathUCX || preference.DemandsRDMA()) {
		return nil, ucx.ErrNotBuilt
	}
	selected, err := ucx.SelectDevices(preference.Devices)
	if err == nil {
		d.choices, err = preference.Choices(selected)
	}
	if err != nil {
		return nil, err
	}
	if !preference.HostMemory {
		ucx.FindGaudi()
	}
	d.fabric = ucx.NewFabric(selected, preference)
	d.users.init(d.fabric.Close)
	d.alive, d.stop = context.WithCancelCause(auth.With(context.Background(), id))
	return d, nil
}

// CloseIdleSessions has each session end once it has not been in use for some time. The next call to its node opens another.
// A pin, a reservation or a wait keeps a session in use. Call this before the first session is opened.
func (d *Dialer) CloseIdleSessions(after time.Duration) { d.idleTimeout = after }

func (d *Dialer) onLease(lease *proto.Lease) {
	if d.hooks.OnLease != nil {
		d.hooks.OnLease(lease)
	}
}

// Counts returns what the sessions have done over RDMA, and how many frames they have sent.
func (d *Dialer) Counts() (_ ucx.Counts, frames uint64) { return d.fabric.Counts(), d.frames.Load() }

// NICs describes the RDMA ports that the sessions use.
func (d *Dialer) NICs() []*proto.NICStatus { return d.fabric.NICs() }

// Register lets every session's transfers use memory in place, until unregister is called. Unless onHost is set, the
// memory may be a device's.
func (d *Dialer) Register(memory []byte, onHost bool) (unregister func(), err error) {
	if !d.users.acquire() {
		return nil, kvstore.ErrClosed
	}
	defer d.users.release()
	if len(memory) == 0 {
		return func() {}, nil
	}
	return d.fabric.Register(memory, onHost)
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
