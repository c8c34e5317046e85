// Package host identifies the machine that the process runs on, and its network interfaces. It has no locks.
package host

import (
	"fmt"
	"hash/fnv"
	"os"
	"sync"
)

// BootID returns the random text that the kernel has chosen at its start.
func BootID() ([]byte, error) { return os.ReadFile("/proc/sys/kernel/random/boot_id") }

// ID returns a name for this machine, until its next boot. It is the same in all containers of one machine.
var ID = sync.OnceValue(func() string {
	name, err := BootID()
	if err != nil {
		text, _ := os.Hostname()
		name = []byte(text)
	}
	digest := fnv.New64a()
	_, _ = digest.Write(name)
	return fmt.Sprintf("%016x", digest.Sum64())
})
