package ucx

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/proto"
)

// Preference says how a client or a node wants UCX to be used. The zero value gives the defaults.
type Preference struct {
	// Devices names the RDMA devices or ports to use, as for [SelectDevices].
	Devices []string
	// Transports names the UCX transports to try, best first. If it is empty, UCX chooses.
	Transports []string
	// Workers is the number of sessions with each node that is called, and of the UCX workers on each NIC that they share.
	Workers int
	// NoGaudiOrder keeps the default order of transports even on a host that has a Gaudi device.
	NoGaudiOrder bool
	// HostMemory promises that every buffer is in host memory, unless a call states otherwise.
	HostMemory bool
}

// MaxWorkers bounds [Preference.Workers].
const MaxWorkers = 16

// NodeWorkers returns the most workers with which a node serves its callers on each NIC.
func NodeWorkers() int { return min(runtime.GOMAXPROCS(0), 4) }

const tcp = "tcp"

// gaudiOrder is the default of [Preference.Transports] on a host that has a Gaudi device.
var gaudiOrder = []string{"gaudi", "rc_verbs", "ud_verbs", "rc_mlx5", "ud_mlx5", tcp}

// These are the UCX transports that a user may name, besides tcp. A data transport carries a session's bytes. A wireup
// transport only helps UCX to connect one. The accelerators' transports may be named, but are added wherever they
// exist. aliases has UCX's short names.
var (
	dataTransports        = []string{"rc_mlx5", "rc_verbs", "dc_mlx5", efaTransport}
	wireupTransports      = []string{"ud_mlx5", "ud_verbs"}
	acceleratorTransports = []string{"gaudi_gdr", "cuda_copy", "rocm_copy", "ze_copy"}
	aliases               = map[string][]string{
		"ib": dataTransports, "rc": dataTransports[:2], "rc_x": {"rc_mlx5"}, "rc_v": {"rc_verbs"}, "dc": {"dc_mlx5"}, "dc_x": {"dc_mlx5"},
		"ud": wireupTransports, "ud_x": {"ud_mlx5"}, "ud_v": {"ud_verbs"},
		"gaudi": {"gaudi_gdr"}, "cuda": {"cuda_copy"}, "rocm": {"rocm_copy"}, "ze": {"ze_copy"},
	}
)

// expand normalizes a user's names, and replaces each alias by the transports that it stands for.
func expand(names []string) (all []string) {
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		if aliases[name] != nil {
			all = append(all, aliases[name]...)
		} else {
			all = append(all, name)
		}
	}
	return all
}

// Check returns an error for a preference that could not work on any host.
func (p *Preference) Check() error {
	known, names := slices.Concat(dataTransports, wireupTransports, acceleratorTransports, []string{tcp}), expand(p.Transports)
	for _, name := range names {
		if !slices.Contains(known, name) {
			return fmt.Errorf("UCX transport %q is not one of %s", name, strings.Join(known, ", "))
		}
	}
	switch {
	case p.Workers < 0 || p.Workers > MaxWorkers:
		return fmt.Errorf("%d UCX workers is not between 1 and %d", p.Workers, MaxWorkers)
	case len(names) > 0 && !slices.ContainsFunc(names, hasHardwareRMA) && (NamesDevices(p.Devices) || !slices.Contains(names, tcp)):
		return errors.New("the UCX transports need one of " + strings.Join(dataTransports, ", ") + ", or tcp and no RDMA device")
	}
	return nil
}

// DemandsRDMA reports whether the user has ruled out every path over TCP as a fallback.
func (p *Preference) DemandsRDMA() bool {
	return NamesDevices(p.Devices) || len(p.Transports) > 0 && !slices.Contains(expand(p.Transports), tcp)
}

// Choice is one way to connect over UCX. Each one-sided choice has contexts of its own.
type Choice struct {
	Mode proto.UCXMode
	// Transports lists the context's transports, as in UCX_TLS.
	Transports string
}

// Emulated is one-sided access that UCX emulates over TCP. A node offers it only with --emulate-rdma.
var Emulated = Choice{proto.UCXMode_UCX_MODE_EMULATED, tcp}

var overTCP = Choice{proto.UCXMode_UCX_MODE_TCP, tcp}

// anyRDMA lets UCX pick among the RDMA transports that the environment allows.
func anyRDMA() Choice { return Choice{proto.UCXMode_UCX_MODE_RDMA, cmp.Or(rdmaTransports(), "ib")} }

// choices implements [Preference.Choices]. have returns the transports of the host's NICs, and is called only if there
// is an order to follow, since it opens the devices.
//
// UCX ignores the order of a list of transports, and picks by its own estimates. So to follow an order, each data
// transport gets a choice, and thus a context, to itself.
func (p *Preference) choices(have func() []string, hasGaudi func() bool) (all []Choice, err error) {
	order := expand(p.Transports)
	if len(order) == 0 && !p.NoGaudiOrder && !p.HostMemory && setting("TLS") == "" && hasGaudi() {
		order = expand(gaudiOrder)
	} else if len(order) == 0 {
		return []Choice{anyRDMA(), overTCP}, nil
	}
	found := have()
	// Use the wireup transports that the order names, or all that the host has if it names none.
	wireup := slices.DeleteFunc(slices.Clone(found), func(name string) bool {
		return !slices.Contains(wireupTransports, name) || !slices.Contains(order, name) && slices.ContainsFunc(order, isWireupTransport)
	})
	for _, name := range order {
		next := overTCP
		if name != tcp {
			next = Choice{proto.UCXMode_UCX_MODE_RDMA, strings.Join(append([]string{name}, wireup...), ",")}
		}
		if (name == tcp || hasHardwareRMA(name) && slices.Contains(found, name)) && !slices.Contains(all, next) {
			all = append(all, next)
		}
	}
	if p.DemandsRDMA() && !slices.ContainsFunc(all, func(c Choice) bool { return c != overTCP }) {
		return nil, fmt.Errorf("no RDMA device in use has any of the UCX transports %s; found: %s", strings.Join(order, ", "), listOrNone(found))
	}
	return all, nil
}

func isWireupTransport(transport string) bool { return slices.Contains(wireupTransports, transport) }

// Choices returns the ways in which a client should try to connect on these RDMA ports, best first. It fails if the
// user demands RDMA and the ports have none of the named transports.
func (p *Preference) Choices(ports []string) ([]Choice, error) {
	return p.choices(func() []string { return transportsOn(ports) }, HasGaudi)
}

// offer returns what a node offers: at most one RDMA choice, and whether it accepts TCP. The RDMA choices are merged
// into one, since the order is up to each client and the node's memory is registered with a single context
// on each NIC.
func (p *Preference) offer(ports []string) (rdma []Choice, takesTCP bool, err error) {
	choices, err := p.Choices(ports)
	takesTCP = slices.Contains(choices, overTCP)
	rdma = slices.DeleteFunc(choices, func(c Choice) bool { return c == overTCP })
	for i := 1; i < len(rdma); i++ {
		dataTransport, _, _ := strings.Cut(rdma[i].Transports, ",")
		rdma[0].Transports += "," + dataTransport
	}
	return rdma[:min(len(rdma), 1)], takesTCP, err
}
