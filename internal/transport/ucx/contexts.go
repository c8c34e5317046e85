//go:build ucx

package ucx

import (
	"net/netip"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// Built reports whether this program has UCX.
const Built = true

// Version returns the version of the UCX library in use.
func Version() string { return binding.Version() }

// setting returns the environment variable UCX_name, or "" if it is not set.
func setting(name string) string {
	value, _ := binding.Setting(name)
	return value
}

// frameSize leaves room for a small value. A larger one is read or written one-sided, or is cut into several frames.
const frameSize = 48 << 10

// settings merges two sets of UCX settings into fixed, and returns it. The fixed ones are needed for correctness, and
// override the user's environment. A tuned one applies only if the user has not set its variable.
func settings(fixed, tuned map[string]string) map[string]string {
	// UCX cannot see Go release memory, so a cached registration could outlive its pages.
	fixed["RCACHE_ENABLE"] = "n"
	// Frames must arrive in order, and with a second rail they might not.
	fixed["MAX_EAGER_RAILS"] = "1"
	tuned["WARN_INVALID_CONFIG"] = "n"
	for name, value := range tuned {
		if _, set := binding.Setting(name); !set {
			fixed[name] = value
		}
	}
	return fixed
}

// newRDMAContext starts a context with RMA on these ports. transports is a list as in UCX_TLS.
func newRDMAContext(transports string, devices []string) (*binding.Context, error) {
	tuned := map[string]string{
		"ZCOPY_THRESH":  "1k", // UCX's own estimate copies even large gets on a slow link
		"MAX_RMA_RAILS": "2",
		// With this timeout, an operation on a dead peer fails in about two seconds instead of a minute.
		"RC_TIMEOUT": "60ms",
		// A worker serves one peer with few messages in flight, so it needs few buffers.
		"IB_RX_QUEUE_LEN": "256",
		"IB_TX_BUFS_GROW": "64",
	}
	return binding.NewContext(settings(map[string]string{"TLS": transports, "NET_DEVICES": strings.Join(devices, ",")}, tuned), true)
}

// newTCPContext starts a context on one network interface. Only probes and the [Emulated] choice set emulateRMA.
func newTCPContext(transports, device string, emulateRMA bool) (*binding.Context, error) {
	// UCX's TCP puts write to an address that the sender chooses, so this side never sends any. The setting does not
	// stop UCX from applying puts that arrive, which is why UCX's ports belong on a private network.
	fixed := map[string]string{"TLS": transports, "NET_DEVICES": device, "TCP_PUT_ENABLE": "n"}
	tuned := map[string]string{"TCP_CONN_NB": "y"} // A blocking connect would ignore deadlines.
	return binding.NewContext(settings(fixed, tuned), emulateRMA)
}

// tcpContexts has one two-sided context for each network interface that a session has used. A context listens only on
// its own interface. The zero value is ready to use.
type tcpContexts struct {
	mu       sync.Mutex
	contexts map[string]*binding.Context
}

// forAddress returns the context for the interface that has this local address, and starts it if necessary.
func (t *tcpContexts) forAddress(ip netip.Addr) (*binding.Context, error) {
	device, err := interfaceOf(ip)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.contexts[device] == nil {
		context, err := newTCPContext(tcp, device, false)
		if err != nil {
			return nil, err
		}
		if t.contexts == nil {
			t.contexts = map[string]*binding.Context{}
		}
		t.contexts[device] = context
	}
	return t.contexts[device], nil
}

// close ends the contexts. It takes no lock, because nothing may use them any more.
func (t *tcpContexts) close() {
	for _, context := range t.contexts {
		context.Close()
	}
}

// newOneSidedContext starts a context for RDMA on devices, or for emulated RMA on the interface that has the address
// ip. accelerators names further transports, which let the context use device memory.
func newOneSidedContext(choice Choice, accelerators, devices []string, ip netip.Addr) (*binding.Context, error) {
	transports := strings.Join(append([]string{choice.Transports}, accelerators...), ",")
	if choice.Mode == proto.UCXMode_UCX_MODE_RDMA {
		return newRDMAContext(transports, devices)
	}
	device, err := interfaceOf(ip)
	if err != nil {
		return nil, err
	}
	return newTCPContext(transports, device, true)
}

// Transports returns the transports that UCX has on these RDMA ports, each as "transport/device". With no ports, it
// returns the transports for TCP on loopback. It starts a context just to ask.
func Transports(devices []string) ([]string, error) {
	choice := anyRDMA()
	if len(devices) == 0 {
		choice = Emulated // it has the same transports as TCP
	}
	context, err := newOneSidedContext(choice, nil, devices, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	if err != nil {
		return nil, err
	}
	defer context.Close()
	return context.Transports(), nil
}
