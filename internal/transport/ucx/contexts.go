//go:build ucx

package ucx

import (
	"strconv"
	"strings"

	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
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

// role has what differs between a client's NICs and a node's.
type role struct {
	// workers bounds the workers on each NIC, and receiveQueue is the number of receive buffers of each.
	workers, receiveQueue int
}

// clientRole takes [Preference.Workers]. A client receives only what it has asked for, so a short queue does.
func clientRole(workers int) role { return role{max(workers, 1), 256} }

func nodeRole() role { return role{NodeWorkers(), 1024} }

// newContext starts a context on one device. fixed and the settings made here are needed for correctness, and override the
// user's environment. tuned ones give way to it.
func newContext(device string, transports []string, fixed, tuned map[string]string, rma bool) (*binding.Context, error) {
	fixed["NET_DEVICES"], fixed["TLS"] = device, strings.Join(transports, ",")
	// UCX cannot see Go release memory, so a cached registration could outlive its pages.
	fixed["RCACHE_ENABLE"] = "n"
	// Nothing is sent by rendezvous. While that is possible, UCX reads only through NICs that can revoke an rkey, and
	// emulates reads on the others, such as EFA.
	fixed["RNDV_THRESH"] = "inf"
	// UCX would otherwise emulate the reads for which it estimates that to be faster.
	setIfKnown(fixed, "PREFER_OFFLOAD", "y")
	tuned["WARN_INVALID_CONFIG"] = "n"
	for name, value := range tuned {
		// UCX_RC_MLX5_RX_QUEUE_LEN, for example, is a user's choice of IB_RX_QUEUE_LEN for one transport.
		if !binding.HasSettingEnding(strings.TrimPrefix(name, "IB")) {
			fixed[name] = value
		}
	}
	return binding.NewContext(fixed, rma)
}

// setIfKnown adds a setting that only newer versions of UCX have.
func setIfKnown(settings map[string]string, name, value string) {
	if binding.KnowsSetting(name) {
		settings[name] = value
	}
}

// newRDMAContext starts a context with RMA on one port. transports is a list as in UCX_TLS.
func newRDMAContext(port, transports string, accelerators []string, r role) (*binding.Context, error) {
	fixed := map[string]string{}
	tuned := map[string]string{
		"ZCOPY_THRESH":    "1k", // UCX's own estimate copies even large gets on a slow link.
		"ADDRESS_VERSION": "v2", // The first format cannot express all of EFA's values.
	}
	setIfKnown(tuned, "MAX_COMPONENT_MDS", strconv.Itoa(maxRails)) // A host with EFA has up to 32 devices.
	setIfKnown(tuned, "MAX_RMA_RAILS", "2")                        // A bonded port has two paths.
	if provider := providerOf(port); provider != "" {
		// The newer protocols of these versions ignore RNDV_THRESH, and emulate reads unless a provider can revoke an rkey.
		if binding.AtLeast(1, 16) && !binding.AtLeast(1, 20) {
			fixed["PROTO_ENABLE"] = "n"
		}
		return newContext(port, append([]string{provider}, accelerators...), fixed, tuned, true)
	}
	// UCX's defaults lock tens of MiB for each worker.
	tuned["IB_RX_QUEUE_LEN"], tuned["IB_RX_BUFS_GROW"], tuned["IB_TX_BUFS_GROW"] = strconv.Itoa(r.receiveQueue), "256", "64"
	// With RC each rail has a send queue. Some drivers add a slot and round up to a power of two, which doubles UCX's 256.
	tuned["IB_TX_QUEUE_LEN"] = "255"
	if !binding.AtLeast(1, 16) {
		fixed["REG_METHODS"] = "direct" // These versions have a second cache of registrations, for each NIC.
	}
	return newContext(port, append([]string{transports}, accelerators...), fixed, tuned, true)
}

// newTCPContext starts a context on one network interface. Only probes and the [Emulated] choice set emulateRMA.
func newTCPContext(device string, accelerators []string, emulateRMA bool) (*binding.Context, error) {
	// UCX's TCP puts write to an address that the sender chooses, so this side never sends any. The setting does not
	// stop UCX from applying puts that arrive, which is why only callers with access to all keys get this mode.
	fixed := map[string]string{"TCP_PUT_ENABLE": "n"}
	tuned := map[string]string{"TCP_CONN_NB": "y"} // A blocking connect would hold up the worker's other sessions.
	// A worker over TCP ends with its last session. By default UCX takes its buffers from malloc and asks for huge pages there.
	// That advice outlasts the buffers, so each worker would leave 2 MiB of the process's heap that does not stay trimmed.
	tuned["ALLOC_PRIO"] = "mmap,md:*,heap"
	return newContext(device, append([]string{tcp}, accelerators...), fixed, tuned, emulateRMA)
}
