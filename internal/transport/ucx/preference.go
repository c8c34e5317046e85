package ucx

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/proto"
)

// Preference is how a client or a node wants UCX used. The zero value is the default.
type Preference struct {
	// Devices is as for [SelectDevices].
	Devices []string
	// Transports is in order, best first.
	Transports []string
	// Workers is how many serve each peer, each in a session of its own.
	Workers int
	// NoGaudiOrder keeps a Gaudi device from changing the default of Transports.
	NoGaudiOrder bool
	// HostMemory says that no buffer is a device's, unless a call states it.
	HostMemory bool
}

// MaxWorkers bounds [Preference.Workers].
const MaxWorkers = 16

const tcp = "tcp"

var gaudiOrder = []string{"gaudi", "rc_verbs", "ud_verbs", "rc_mlx5", "ud_mlx5", tcp}

// Carriers move a session's bytes, helpers only wire them up, and accelerators' transports are added wherever they exist.
var (
	carriers     = []string{"rc_mlx5", "rc_verbs", "dc_mlx5", "srd"}
	helpers      = []string{"ud_mlx5", "ud_verbs"}
	accelerators = []string{"gaudi_gdr", "cuda_copy", "rocm_copy", "ze_copy"}
	aliases      = map[string][]string{
		"ib": carriers, "rc": carriers[:2], "rc_x": {"rc_mlx5"}, "rc_v": {"rc_verbs"}, "dc": {"dc_mlx5"}, "dc_x": {"dc_mlx5"},
		"ud": helpers, "ud_x": {"ud_mlx5"}, "ud_v": {"ud_verbs"},
		"gaudi": {"gaudi_gdr"}, "cuda": {"cuda_copy"}, "rocm": {"rocm_copy"}, "ze": {"ze_copy"},
	}
)

func expand(names []string) (all []string) {
	for _, name := range names {
		if name = strings.ToLower(strings.TrimSpace(name)); aliases[name] != nil {
			all = append(all, aliases[name]...)
		} else {
			all = append(all, name)
		}
	}
	return all
}

// Check refuses what could work on no host.
func (p *Preference) Check() error {
	known, names := slices.Concat(carriers, helpers, accelerators, []string{tcp}), expand(p.Transports)
	for _, name := range names {
		if !slices.Contains(known, name) {
			return fmt.Errorf("UCX transport %q is not one of %s", name, strings.Join(known, ", "))
		}
	}
	switch {
	case p.Workers < 0 || p.Workers > MaxWorkers:
		return fmt.Errorf("%d UCX workers is not between 1 and %d", p.Workers, MaxWorkers)
	case len(names) > 0 && !slices.ContainsFunc(names, hasHardwareRMA) && (NamesDevices(p.Devices) || !slices.Contains(names, tcp)):
		return errors.New("the UCX transports need one of " + strings.Join(carriers, ", ") + ", or tcp and no RDMA device")
	}
	return nil
}

// DemandsRDMA reports whether the user has ruled out TCP, and with it gRPC as a last resort.
func (p *Preference) DemandsRDMA() bool {
	return NamesDevices(p.Devices) || len(p.Transports) > 0 && !slices.Contains(expand(p.Transports), tcp)
}

// Choice is one way to try.
type Choice struct {
	Mode proto.UCXMode
	// Transports is those of the context, as in UCX_TLS.
	Transports string
}

// Emulated is what a node offers to tests.
var Emulated = Choice{proto.UCXMode_UCX_MODE_EMULATED, tcp}

var overTCP = Choice{proto.UCXMode_UCX_MODE_TCP, tcp}

// anyRDMA leaves the choice to UCX.
func anyRDMA() Choice { return Choice{proto.UCXMode_UCX_MODE_RDMA, cmp.Or(rdmaTransports(), "ib")} }

// choices returns the ways to try, in order, on a host whose NICs have these transports. UCX would choose within
// a list by its own estimates, so each carrier gets a context to itself.
func (p *Preference) choices(have func() []string, hasGaudi func() bool) (all []Choice, err error) {
	order := expand(p.Transports)
	if len(order) == 0 && !p.NoGaudiOrder && !p.HostMemory && setting("TLS") == "" && hasGaudi() {
		order = expand(gaudiOrder)
	} else if len(order) == 0 {
		return []Choice{anyRDMA(), overTCP}, nil
	}
	found := have()
	wiring := slices.DeleteFunc(slices.Clone(found), func(name string) bool {
		return !slices.Contains(helpers, name) || !slices.Contains(order, name) && slices.ContainsFunc(order, isHelper)
	})
	for _, name := range order {
		next := overTCP
		if name != tcp {
			next = Choice{proto.UCXMode_UCX_MODE_RDMA, strings.Join(append([]string{name}, wiring...), ",")}
		}
		if (name == tcp || hasHardwareRMA(name) && slices.Contains(found, name)) && !slices.Contains(all, next) {
			all = append(all, next)
		}
	}
	if p.DemandsRDMA() && !slices.ContainsFunc(all, func(c Choice) bool { return c != overTCP }) {
		return nil, fmt.Errorf("no RDMA device in use has any of the UCX transports %s; found: %s", strings.Join(order, ", "), cmp.Or(strings.Join(found, ", "), "none"))
	}
	return all, nil
}

func isHelper(transport string) bool { return slices.Contains(helpers, transport) }

// Choices returns the ways to try on these RDMA ports, in order.
func (p *Preference) Choices(ports []string) ([]Choice, error) {
	return p.choices(func() []string { return transportsOn(ports) }, HasGaudi)
}

// offer returns a node's one RDMA context, if it has any, and whether it takes TCP. Its clients choose the order.
func (p *Preference) offer(ports []string) (rdma []Choice, takesTCP bool, err error) {
	choices, err := p.Choices(ports)
	takesTCP = slices.Contains(choices, overTCP)
	if rdma = slices.DeleteFunc(choices, func(c Choice) bool { return c == overTCP }); len(rdma) > 1 {
		for _, other := range rdma[1:] {
			carrier, _, _ := strings.Cut(other.Transports, ",")
			rdma[0].Transports += "," + carrier
		}
	}
	return rdma[:min(len(rdma), 1)], takesTCP, err
}
