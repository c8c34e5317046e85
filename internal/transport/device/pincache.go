package device

import (
	"container/list"
	"context"
	"iter"
	"log/slog"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
)

const (
	// windowBytes is the unit of pinning, and the most that one copy moves.
	windowBytes = 4 << 20
	// maxPinnedWindows bounds what one [PinCache] keeps pinned to 16 GiB.
	maxPinnedWindows = 4096
	// pinThreshold is the demand, in bytes, from which a window is worth pinning.
	pinThreshold = 1 << 20
	// maxTrackedWindows bounds the number of unpinned windows whose demand is remembered.
	maxTrackedWindows = 4096
	// pinRetryDelay is how long nothing more is pinned after the driver has refused a window.
	pinRetryDelay = time.Minute
	// concurrentCopies is the number of copies that one transfer has under way at once.
	concurrentCopies = 4
)

// PinCache copies between devices and a large mapping, and keeps the recently used parts of that mapping pinned
// (page-locked). A device reaches pinned memory by DMA, while its driver passes other memory through a buffer of its
// own. A PinCache is safe for concurrent use.
//
// The mapping is divided into aligned windows, and each is pinned as a whole. CUDA may fail a copy that is only partly
// inside a pinned range, so a transfer is cut at the windows' edges. Several goroutines then each take a chunk, pin its
// window if need be, and copy it. So the copies overlap each other, and also the pinning of later windows.
//
// Pinning a window costs more than a small copy. So each chunk adds the size of its whole [Span] to its window's
// demand, and the window is pinned once that reaches pinThreshold. A large value is thus pinned at once, and small
// values only where many are copied. When the cache is full, it unpins the least recently used window that is idle.
type PinCache struct {
	mapping []byte
	// capacity is the most windows that may be pinned.
	capacity int

	// pinMu is held while a window is evicted or pinned, so that no window is pinned twice and capacity is kept. Copies
	// in windows that are pinned already do not take it. It comes before mu.
	pinMu sync.Mutex

	// mu guards the fields below, and the users of each window. It is not held while a driver is called.
	mu sync.Mutex
	// pinned has the pinned windows by their index. recency lists them too, with the most recently used in front.
	pinned  map[int]*window
	recency list.List
	// demand has the demand of windows that are not pinned, by their index. It is emptied when it is full.
	demand map[int]int
	// retryAt is when pinning may be tried again after a refusal.
	retryAt time.Time
}

// window is a pinned part of the mapping.
type window struct {
	index int
	unpin func()
	// element is the window's place in PinCache.recency.
	element *list.Element
	// users counts the copies under way. A window that has users must stay pinned.
	users int
}

// NewPinCache returns a cache with nothing pinned. mapping must be writable, because UCX pins no other memory. It must
// also be for the cache's use alone, because anyone else's copy could cross the edge of a pinned window. With a nil
// mapping, the cache pins nothing.
func NewPinCache(mapping []byte) *PinCache {
	return &PinCache{mapping: mapping, capacity: maxPinnedWindows, pinned: map[int]*window{}, demand: map[int]int{}}
}

// Span pairs a buffer on a device with as many bytes of a [PinCache]'s mapping, from Offset on.
type Span struct {
	OnDevice []byte
	Offset   int
	// Unpinned is the same bytes in another mapping, which the cache never pins. A copy uses it if its window is not
	// pinned, so that the window may be pinned while that copy runs.
	Unpinned []byte
}

// chunk is the part of a span that lies in one window.
type chunk struct {
	Span
	// spanBytes is the size of the whole span.
	spanBytes int
}

// chunksOf cuts the spans at the edges of windows.
func chunksOf(spans []Span) iter.Seq[chunk] {
	return func(yield func(chunk) bool) {
		for _, span := range spans {
			for start := 0; start < len(span.OnDevice); {
				offset := span.Offset + start
				end := min(len(span.OnDevice), start+windowBytes-offset%windowBytes)
				part := Span{OnDevice: span.OnDevice[start:end], Offset: offset, Unpinned: span.Unpinned[start:end]}
				if !yield(chunk{part, len(span.OnDevice)}) {
					return
				}
				start = end
			}
		}
	}
}

// Copy fills the spans' buffers, which lie on d, if toDevice is set, and reads them out otherwise. A refusal to pin is
// not an error. Once Copy returns, with any result, nothing touches the buffers.
func (c *PinCache) Copy(ctx context.Context, d *Device, spans []Span, toDevice bool) error {
	// A lone small span has nothing to overlap with, and would only lose time waiting for another thread.
	if len(spans) == 1 && len(spans[0].OnDevice) < pinThreshold || d.Driver.NeedsCallersThread() {
		for part := range chunksOf(spans) {
			if err := c.copyChunk(ctx, d, part, toDevice); err != nil {
				return err
			}
		}
		return nil
	}
	return parallel.Limited(ctx, concurrentCopies, chunksOf(spans), func(part chunk) error {
		return c.copyChunk(ctx, d, part, toDevice)
	})
}

// copyChunk copies one chunk, through its pinned window if possible, and returns once the bytes have arrived.
func (c *PinCache) copyChunk(ctx context.Context, d *Device, part chunk, toDevice bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.acquire(d.Driver, part)
	if w == nil {
		return d.Copy(part.OnDevice, part.Unpinned, toDevice)
	}
	defer c.release(w)
	return d.Copy(part.OnDevice, c.mapping[part.Offset:][:len(part.OnDevice)], toDevice)
}

// acquire returns the chunk's window, which then stays pinned until release. It returns nil if the window is not worth
// pinning, or cannot be pinned.
func (c *PinCache) acquire(driver Driver, part chunk) *window {
	if c.mapping == nil {
		return nil
	}
	index := part.Offset / windowBytes
	w, shouldPin := c.lookUp(index, part.spanBytes)
	if !shouldPin {
		return w
	}
	c.pinMu.Lock()
	defer c.pinMu.Unlock()
	// While this copy waited for the lock, another may have pinned the window, or have been refused.
	w, shouldPin = c.lookUp(index, pinThreshold)
	if !shouldPin {
		return w
	}
	if !c.makeRoom() {
		return nil
	}
	return c.pin(driver, index)
}

// lookUp returns a window with one more user, if it is pinned. Otherwise it adds to the window's demand, and reports
// whether to pin it now.
func (c *PinCache) lookUp(index, demand int) (_ *window, shouldPin bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := c.pinned[index]
	if w != nil {
		w.users++
		c.recency.MoveToFront(w.element)
		return w, false
	}
	demand += c.demand[index]
	if demand >= pinThreshold {
		delete(c.demand, index)
		return nil, !time.Now().Before(c.retryAt)
	}
	if len(c.demand) == maxTrackedWindows {
		clear(c.demand)
	}
	c.demand[index] = demand
	return nil, false
}

// makeRoom unpins a window if the cache is full. It reports false if all are in use. The caller holds pinMu.
func (c *PinCache) makeRoom() bool {
	c.mu.Lock()
	if len(c.pinned) < c.capacity {
		c.mu.Unlock()
		return true
	}
	victim := c.evictLocked()
	c.mu.Unlock()
	if victim == nil {
		return false
	}
	victim.unpin()
	return true
}

// evictLocked removes the least recently used idle window from the cache, and returns it still pinned. It returns nil
// if no window is idle.
func (c *PinCache) evictLocked() *window {
	for element := c.recency.Back(); element != nil; element = element.Prev() {
		w := element.Value.(*window)
		if w.users == 0 {
			c.recency.Remove(element)
			delete(c.pinned, w.index)
			return w
		}
	}
	return nil
}

// pin pins a window and returns it with one user, or returns nil if the driver refuses. The caller holds pinMu.
func (c *PinCache) pin(driver Driver, index int) *window {
	start := index * windowBytes
	end := min(start+windowBytes, len(c.mapping))
	unpin, err := driver.Pin(c.mapping[start:end])
	if err != nil {
		slog.Debug("cannot pin the node's memory for the device, so copies are slower", "reason", err)
		c.mu.Lock()
		c.retryAt = time.Now().Add(pinRetryDelay)
		c.mu.Unlock()
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	w := &window{index: index, unpin: unpin, users: 1}
	w.element = c.recency.PushFront(w)
	c.pinned[index] = w
	return w
}

func (c *PinCache) release(w *window) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w.users--
}

// Close unpins everything. Call it when no Copy is running, and before the mapping is unmapped: a pin that outlived its
// mapping would send later copies at those addresses to the old pages.
func (c *PinCache) Close() {
	c.mu.Lock()
	pinned := c.pinned
	c.pinned = map[int]*window{}
	c.recency.Init()
	c.mu.Unlock()
	for _, w := range pinned {
		w.unpin()
	}
}
