package ucx

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
)

// NoDevices turns RDMA off, if it is the only name in a list of devices.
const NoDevices = "none"

// NamesDevices reports whether a user's list names RDMA devices, which makes RDMA mandatory.
func NamesDevices(names []string) bool {
	return len(names) > 0 && !slices.Equal(names, []string{NoDevices})
}

// SelectDevices returns the active RDMA ports to use, each as "device:port". A name is a device or one of its ports,
// or several with commas between them. It is an error if a name matches no active port. With no names, the result is every
// active port that UCX_NET_DEVICES and UCX_TLS allow. The devices of [providers] are used only if they are named.
func SelectDevices(names []string) ([]string, error) {
	return SelectDevicesIn(os.DirFS("/sys/class/infiniband"), names)
}

// providers has the UCT components that are not part of UCX. Each has one transport of the same name, and devices whose names
// start with it and that have the port 1. docs/provider.md says how to add one.
var providers = []string{"sim"}

// efaTransport is UCX's transport for Amazon's EFA.
const efaTransport = "srd"

// providerOf returns the provider that a device or port belongs to, or "".
func providerOf(device string) string {
	for _, provider := range providers {
		if strings.HasPrefix(device, provider) {
			return provider
		}
	}
	return ""
}

// SelectDevicesIn is [SelectDevices] on a view of /sys/class/infiniband.
func SelectDevicesIn(sys fs.FS, names []string) ([]string, error) {
	if len(names) > 0 && !NamesDevices(names) {
		return nil, nil
	}
	names = strings.FieldsFunc(strings.Join(names, ","), func(r rune) bool { return r == ',' || r == ' ' })
	var active, found []string
	states, _ := fs.Glob(sys, "*/ports/*/state") // the pattern is valid
	for _, file := range states {
		port := strings.Replace(path.Dir(file), "/ports/", ":", 1)
		if state, _ := fs.ReadFile(sys, file); strings.Contains(string(state), "ACTIVE") {
			active, found = append(active, port), append(found, port)
		} else {
			found = append(found, port+" (down)")
		}
	}
	if len(names) == 0 {
		if rdmaTransports() == "" {
			return nil, nil
		}
		return slices.DeleteFunc(active, func(port string) bool { return !environmentAllows(port) }), nil
	}
	if slices.ContainsFunc(names, func(name string) bool { return providerOf(name) != "" }) {
		ports := providedPorts()
		active, found = append(active, ports...), append(found, ports...)
	}
	for _, name := range names {
		if !slices.ContainsFunc(active, func(port string) bool { return matchesAny(port, name) }) {
			return nil, fmt.Errorf("RDMA device %q is missing or down; found: %s", name, listOrNone(found))
		}
	}
	return slices.DeleteFunc(active, func(port string) bool { return !matchesAny(port, names...) }), nil
}

// listOrNone formats names for an error message.
func listOrNone(names []string) string { return cmp.Or(strings.Join(names, ", "), "none") }

// matchesAny reports whether one of the names is this port or its device.
func matchesAny(port string, names ...string) bool {
	device, _, _ := strings.Cut(port, ":")
	return slices.Contains(names, port) || slices.Contains(names, device)
}

// environmentAllows reports whether UCX_NET_DEVICES allows a port. A leading "^" makes it a list of exclusions.
func environmentAllows(port string) bool {
	list, excluded := strings.CutPrefix(setting("NET_DEVICES"), "^")
	return list == "" || list == "all" || matchesAny(port, strings.Split(list, ",")...) != excluded
}

// rdmaTransports returns the user's UCX_TLS, narrowed to RDMA transports, or "" if none is left. Other transports would
// listen on other interfaces.
func rdmaTransports() string {
	switch list := setting("TLS"); {
	case list == "" || list == "all":
		return "ib"
	case strings.HasPrefix(list, "^"):
		return list + ",tcp,sm,self"
	default:
		return strings.Join(slices.DeleteFunc(strings.Split(list, ","), func(name string) bool {
			return name != "ib" && !strings.HasPrefix(name, "ud") && !hasHardwareRMA(name)
		}), ",")
	}
}

// hasHardwareRMA reports whether a UCX transport's name belongs to a family whose NICs can offer RMA. Whether one
// does is known only once it is connected.
func hasHardwareRMA(transport string) bool {
	families := append([]string{"rc", "dc", efaTransport}, providers...)
	return slices.ContainsFunc(families, func(prefix string) bool { return strings.HasPrefix(transport, prefix) })
}

// HasGaudi reports whether the host has a Gaudi accelerator, going by its PCI vendor ID.
func HasGaudi() bool {
	sys := os.DirFS("/sys/class/accel")
	vendors, _ := fs.Glob(sys, "*/device/vendor") // the pattern is valid
	return slices.ContainsFunc(vendors, func(file string) bool {
		vendor, _ := fs.ReadFile(sys, file)
		return strings.TrimSpace(string(vendor)) == "0x1da3"
	})
}
