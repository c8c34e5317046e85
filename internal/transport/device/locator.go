package device

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/kvstore"
)

// maxKnown bounds the remembered allocations.
const maxKnown = 4096

// Locator says where buffers lie, and remembers the allocations that it has found on devices. Such an
// answer is safe when it is out of date, since a driver also copies the host's memory. The answer
// "host" is not, so it is never kept.
type Locator struct {
	Drivers []Driver

	mu sync.RWMutex
	// known is in order, and has no overlaps.
	known []Allocation
}

// Locate returns b's device, or nil for the host. stated is not [kvstore.MemoryHost].
func (l *Locator) Locate(b []byte, stated kvstore.MemoryType) (*Device, error) {
	if stated == kvstore.MemoryAuto {
		return l.find(b), nil
	}
	i := slices.IndexFunc(l.Drivers, func(d Driver) bool { return d.Family() == stated.String() })
	if i < 0 {
		return nil, fmt.Errorf("%w: UCX has no device for %v memory, or no driver; found: %s", ErrUnusable, stated, l.families())
	} else if found := l.find(b); found != nil {
		return found, nil
	}
	return &Device{Driver: l.Drivers[i], Type: stated.String(), Stated: true}, nil
}

func (l *Locator) families() string {
	var names []string
	for _, d := range l.Drivers {
		names = append(names, d.Family())
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

func (l *Locator) find(b []byte) *Device {
	if len(l.Drivers) == 0 {
		return nil
	} else if found := l.recall(memory.Address(b)); found != nil {
		return found
	}
	for _, driver := range l.Drivers {
		if allocation, ok := driver.Identify(b); ok {
			l.remember(allocation)
			return allocation.Device
		}
	}
	return nil
}

func (l *Locator) firstEndingAfter(address uintptr) int {
	return sort.Search(len(l.known), func(i int) bool { return l.known[i].End > address })
}

func (l *Locator) recall(address uintptr) *Device {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if i := l.firstEndingAfter(address); i < len(l.known) && l.known[i].Start <= address {
		return l.known[i].Device
	}
	return nil
}

func (l *Locator) remember(a Allocation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.known) == maxKnown {
		l.known = nil
	}
	first := l.firstEndingAfter(a.Start)
	last := first
	for last < len(l.known) && l.known[last].Start < a.End {
		last++
	}
	l.known = slices.Replace(l.known, first, last, a)
}
