//go:build ucx

package ucx

import (
	"net/netip"
	"strconv"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// Built reports whether this program has UCX.
const Built = true

// Version returns that of the UCX library in use.
func Version() string { return binding.Version() }

func setting(name string) string {
	value, _ := binding.Setting(name)
	return value
}

const (
	// One-sided frames hold small values only. Two-sided ones hold 256 KiB pieces.
	oneSidedFrame = 48 << 10
	twoSidedFrame = 264 << 10
	// tcpSegment lets a whole frame go as one message.
	tcpSegment = twoSidedFrame + 4<<10
)

func frameSize(mode proto.UCXMode) int {
	if mode == proto.UCXMode_UCX_MODE_TCP {
		return twoSidedFrame
	}
	return oneSidedFrame
}

// settings returns fixed, and each tuned setting whose variable the user has not set.
func settings(fixed, tuned map[string]string) map[string]string {
	// A registration cache would outlive Go memory, whose release UCX cannot see.
	fixed["RCACHE_ENABLE"] = "n"
	// The node keeps frames in order, and a second rail would not.
	fixed["MAX_EAGER_RAILS"] = "1"
	tuned["WARN_INVALID_CONFIG"] = "n"
	for name, value := range tuned {
		if _, set := binding.Setting(name); !set {
			fixed[name] = value
		}
	}
	return fixed
}

func newRDMAContext(transports string, devices []string) (*binding.Context, error) {
	tuned := map[string]string{
		"ZCOPY_THRESH":  "1k", // UCX's own estimate copies even large gets on a slow link
		"MAX_RMA_RAILS": "2",
		// A dead peer then fails an operation in about two seconds, not a minute.
		"RC_TIMEOUT": "60ms",
		// A worker serves one peer with few messages in flight, so it needs few buffers.
		"IB_RX_QUEUE_LEN": "256",
		"IB_TX_BUFS_GROW": "64",
	}
	return binding.NewContext(settings(map[string]string{"TLS": transports, "NET_DEVICES": strings.Join(devices, ",")}, tuned), true)
}

func newTCPContext(transports, device string, emulateRMA bool) (*binding.Context, error) {
	// With TCP_PUT_ENABLE, any peer could write anywhere in the process.
	fixed := map[string]string{"TLS": transports, "NET_DEVICES": device, "TCP_PUT_ENABLE": "n"}
	tuned := map[string]string{
		"TCP_TX_SEG_SIZE":  strconv.Itoa(tcpSegment),
		"TCP_RX_SEG_SIZE":  strconv.Itoa(tcpSegment),
		"TCP_TX_BUFS_GROW": "2",
		"TCP_RX_BUFS_GROW": "2",
		"TCP_CONN_NB":      "y", // or connecting would ignore deadlines
		"ZCOPY_THRESH":     "4k",
	}
	return binding.NewContext(settings(fixed, tuned), emulateRMA)
}

// tcpContexts has a context for each interface that a session has come by.
type tcpContexts struct {
	mu       sync.Mutex
	contexts map[string]*binding.Context
}

func (t *tcpContexts) on(ip netip.Addr) (*binding.Context, error) {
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

func (t *tcpContexts) close() {
	for _, context := range t.contexts {
		context.Close()
	}
}

// newOneSidedContext returns the context of a mode that is not two-sided.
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

// Transports returns what UCX has for sessions on these RDMA ports, or with none for TCP on loopback.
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
