// Package version reports the version of remotedram that is linked into this program. It has no locks.
package version

import "runtime/debug"

const module = "github.com/remotedram/remotedram"

// stamp is the version that the linker sets with -X in builds from a checkout. The Makefile and tools/install name
// this variable.
var stamp string

// String returns the version that the linker set, or else the version of the Go module, or else "(devel)".
func String() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range append(info.Deps, &info.Main) {
			if m.Path == module && m.Version != "" {
				return m.Version
			}
		}
	}
	return "(devel)"
}
