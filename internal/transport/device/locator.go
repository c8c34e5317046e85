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

// maxCached bounds a locator's cache. A full cache is emptied.
const maxCached = 4096

// Locator finds the device that a buffer lies on. It is safe for concurrent use.
//
// Asking a driver is slow, so the locator caches the allocations that it has found on devices. A stale entry is safe,
// because a driver can also copy host memory. The answer "host" is never cached: a device may later get that address,
// and the CPU would then fault on it.
type Locator struct {
	Drivers []Driver

	mu sync.RWMutex
	// cache is sorted by address, and its allocations do not overlap.
	cache []Allocation
}

// Locate returns b's device, or nil for the host. stated is the type that the caller has given, and must not be
// [kvstore.MemoryHost]. Locate fails only if a stated type has no driver. If no driver recognizes b, Locate trusts the
// stated type.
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

// families lists the drivers for an error message.
func (l *Locator) families() string {
	var names []string
	for _, d := range l.Drivers {
		names = append(names, d.Family())
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

// find looks in the cache and then asks each driver. It returns nil if none recognizes b.
func (l *Locator) find(b []byte) *Device {
	if len(l.Drivers) == 0 {
		return nil
	} else if found := l.cached(memory.Address(b)); found != nil {
		return found
	}
	for _, driver := range l.Drivers {
		if allocation, ok := driver.Identify(b); ok {
			l.addToCache(allocation)
			return allocation.Device
		}
	}
	return nil
}

// firstEndingAfterLocked returns the index of the first cached allocation that ends after address.
func (l *Locator) firstEndingAfterLocked(address uintptr) int {
	return sort.Search(len(l.cache), func(i int) bool { return l.cache[i].End > address })
}

func (l *Locator) cached(address uintptr) *Device {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if i := l.firstEndingAfterLocked(address); i < len(l.cache) && l.cache[i].Start <= address {
		return l.cache[i].Device
	}
	return nil
}

// addToCache inserts a, and drops the allocations that it overlaps, which must have been freed.
func (l *Locator) addToCache(a Allocation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.cache) == maxCached {
		l.cache = nil
	}
	first := l.firstEndingAfterLocked(a.Start)
	last := first
	for last < len(l.cache) && l.cache[last].Start < a.End {
		last++
	}
	l.cache = slices.Replace(l.cache, first, last, a)
}
