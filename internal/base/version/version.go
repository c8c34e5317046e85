// Package version names this build.
package version

import "runtime/debug"

const module = "github.com/remotedram/remotedram"

// stamp is set by the linker in builds from a checkout.
var stamp string

// String returns the version of remotedram in this program.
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
