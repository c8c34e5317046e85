//go:build ucx

package ucx

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

var (
	// defaultLocator has every driver but Gaudi's, which must not be opened early. See [FindGaudi].
	defaultLocator = sync.OnceValue(func() *device.Locator {
		return &device.Locator{Drivers: binding.OpenAccelerators("cuda", "rocm", "ze")}
	})
	// gaudiLocator replaces defaultLocator once Gaudi's driver is open. gaudiMu is held to set it.
	gaudiLocator atomic.Pointer[device.Locator]
	gaudiMu      sync.Mutex
)

// Locator returns the process's locator. The first call starts the accelerators' drivers.
func Locator() *device.Locator {
	if l := gaudiLocator.Load(); l != nil {
		return l
	}
	return defaultLocator()
}

// driverTransports returns the transport of each accelerator's driver that the process has.
func driverTransports() (names []string) {
	for _, driver := range Locator().Drivers {
		names = append(names, driver.Transport())
	}
	return names
}

// FindGaudi adds Gaudi's driver to the process's locator, if the process has opened a Gaudi card. If the driver were
// opened before that, UCX would claim a card itself, and take it from the process that needs it.
func FindGaudi() {
	gaudiMu.Lock()
	defer gaudiMu.Unlock()
	if gaudiLocator.Load() != nil || !HasGaudi() || !hasOpenGaudiCard() {
		return
	} else if found := binding.OpenAccelerators("gaudi"); len(found) > 0 {
		gaudiLocator.Store(&device.Locator{Drivers: append(found, defaultLocator().Drivers...)})
	}
}

// hasOpenGaudiCard reports whether this process has a card's device file open. Control files do not count.
func hasOpenGaudiCard() bool {
	for _, path := range binding.OpenFiles("/dev/accel/accel") {
		if !strings.Contains(path, "control") {
			return true
		}
	}
	return false
}

// capabilities has what UCX can do with each RDMA device, by its name without a port. The first call opens the devices.
var capabilities = sync.OnceValue(func() map[string]binding.NIC { return binding.NICs(append([]string{"ib"}, providers...)) })

// nicOf returns the NIC of a "device:port", and the device's name.
func nicOf(port string) (binding.NIC, string) {
	name, _, _ := strings.Cut(port, ":")
	return capabilities()[name], name
}

// providedPorts returns the ports of the [providers] that UCX has loaded, sorted.
func providedPorts() (ports []string) {
	for name := range binding.NICs(providers) {
		ports = append(ports, name+":1")
	}
	slices.Sort(ports)
	return ports
}

// transportsOn returns the UCX transports that any of these RDMA ports has, sorted.
func transportsOn(ports []string) (names []string) {
	for _, port := range ports {
		nic, _ := nicOf(port)
		names = append(names, nic.Transports...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Reaches reports whether a one-sided session can transfer to and from a device's memory directly, and gives the reason
// for logs and for `rdram doctor`. transports are the session's, each as "transport/device".
func Reaches(transports []string, d *device.Device) (_ bool, reason string) {
	var name string
	for _, t := range transports {
		kind, port, _ := strings.Cut(t, "/")
		if kind == tcp {
			return true, "UCX emulates RDMA"
		} else if !hasHardwareRMA(kind) {
			continue
		}
		var nic binding.NIC
		nic, name = nicOf(port)
		switch {
		case slices.Contains(nic.Registers, d.Type):
			return true, fmt.Sprintf("%s registers %s memory", name, d.Type)
		case nic.TakesDMABuf && d.Exports:
			return true, fmt.Sprintf("%s registers %s memory that its driver exports as a dma-buf", name, d.Type)
		}
	}
	return false, fmt.Sprintf("%s cannot register %s memory", name, d.Type)
}
