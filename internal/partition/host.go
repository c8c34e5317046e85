package partition

import (
	"fmt"
	"hash/fnv"
	"os"
	"sync"
)

// ThisHost returns a [Member]'s Host. It is the same in all containers of one machine.
var ThisHost = sync.OnceValue(func() string {
	name, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		text, _ := os.Hostname()
		name = []byte(text)
	}
	digest := fnv.New64a()
	_, _ = digest.Write(name)
	return fmt.Sprintf("%016x", digest.Sum64())
})
