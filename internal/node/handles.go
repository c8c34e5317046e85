package node

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// These errors end a session, because a correct client never causes them.
var (
	errHandle = fmt.Errorf("%w: a handle is unknown, in use or of the wrong kind", wire.ErrMalformed)
	errBounds = fmt.Errorf("%w: an access is outside its handle's memory", wire.ErrMalformed)
)

// entry is the memory behind a handle: a pinned record, a reservation or a window. None of them moves while the entry lasts,
// except that a reservation may when it grows.
type entry struct {
	// pinned is the record. For a window it only describes the memory.
	pinned store.Pinned
	window *window
	// shortLived marks the pin of a plain get, which the client releases as soon as it has copied the value. loaded marks such
	// a pin of a slow frame, which has probably read the value from the disk.
	shortLived, loaded bool

	// If reserved is set, the entry is a reservation, and its commit will write key with these options.
	reserved    bool
	reservation store.Reservation
	key         string
	options     request.WriteOptions
	// relay is nil unless the reservation is being passed on to the key's backups.
	relay *relay

	// transfers counts the bulk calls and fills that use the memory. If the entry is freed meanwhile, it is only marked as released,
	// and the last of them frees it. Until then it counts as short-lived: the status shows it, but it causes no ErrFull.
	transfers int
	released  bool
}

// memory returns the entry's bytes, and their offset in the node's memory.
func (e *entry) memory() (data []byte, addr uint64) {
	if e.reserved {
		return e.reservation.Value, e.reservation.ValueAddr
	}
	return e.pinned.Value, e.pinned.ValueAddr
}

// slice returns the bytes at an offset in the whole value, if the entry has all of them.
func (e *entry) slice(offset, size uint64) ([]byte, error) {
	data, _ := e.memory()
	offset -= e.pinned.Offset
	if offset > uint64(len(data)) || size > uint64(len(data))-offset {
		return nil, errBounds
	}
	return data[offset:][:size], nil
}

// usage is the size of some entries. A value counts once, however many of them pin it.
type usage struct {
	bytes int64
	// refs counts the entries by the address of their memory.
	refs map[uint64]int
}

// handles has one session's pins and reservations, and bounds them. handler.mu guards it.
//
// The client chooses the number of a handle, and sends it with the request that pins or reserves. So a client that gives up on
// that request can release the handle without having seen the reply. Its release may then overtake the request, if that is in
// a slow frame. So while there are slow frames, released handles are remembered as cancelled, and get no entry.
type handles struct {
	node    *Node
	session *session
	// Only put and take change entries, so that the usages and loadedBytes stay right.
	entries map[uint64]*entry
	// The pins of plain gets are limited apart from the others, so that a session with many views can still read.
	shortLived, longLived usage
	// loadedBytes is the size of the entries that are marked as loaded.
	loadedBytes int64
	// cancelled is emptied whenever slowFrames falls to 0.
	cancelled  map[uint64]bool
	slowFrames int
	// committing has the reservations of pending commits that may come back to the session: see [write.returnsReservation].
	committing map[uint64]*entry
}

func (h *handles) usageOf(e *entry) *usage {
	if e.shortLived {
		return &h.shortLived
	}
	return &h.longLived
}

// put gives an entry a handle that is not in use.
func (h *handles) put(handle uint64, e *entry) {
	h.entries[handle] = e
	h.count(e, 1)
}

// take removes a handle that is in use. The caller then owns its entry.
func (h *handles) take(handle uint64) {
	h.count(h.entries[handle], -1)
	delete(h.entries, handle)
}

// count adds an entry to the session's totals if delta is 1, or subtracts it if delta is -1.
func (h *handles) count(e *entry, delta int) {
	u := h.usageOf(e)
	data, addr := e.memory()
	u.refs[addr] += delta
	if u.refs[addr] == 0 {
		delete(u.refs, addr)
		u.bytes -= int64(len(data))
	} else if u.refs[addr] == 1 && delta > 0 {
		u.bytes += int64(len(data))
	}
	if e.loaded {
		h.loadedBytes += int64(delta * len(data))
	}
	h.session.heldBytes.Store(h.shortLived.bytes + h.longLived.bytes)
}

// add is like put, for a request that may have waited. It frees the entry if the handle has been cancelled meanwhile. If the
// client has used the handle for something else, it also ends the session.
func (h *handles) add(handle uint64, e *entry) {
	if h.entries[handle] != nil {
		h.session.end(errHandle)
	} else if !h.cancelled[handle] {
		h.put(handle, e)
		return
	}
	h.free(e)
}

// reservation returns the entry of a handle, if it is a reservation of at least size bytes that no transfer is using.
func (h *handles) reservation(handle, size uint64) (*entry, error) {
	e := h.entries[handle]
	if e == nil || !e.reserved || e.transfers > 0 {
		return nil, errHandle
	}
	if size > uint64(len(e.reservation.Value)) {
		return nil, errBounds
	}
	return e, nil
}

// reservedPart returns the entry of a handle and a part of its memory, if it is a reservation that has that part.
func (h *handles) reservedPart(handle, offset, size uint64) (*entry, []byte, error) {
	e := h.entries[handle]
	if e == nil || !e.reserved {
		return nil, nil, errHandle
	}
	part, err := e.slice(offset, size)
	return e, part, err
}

// release frees the memory behind a handle. It accepts an unknown one, because a client that has given up on a request cannot
// know whether the request has run.
func (h *handles) release(handle uint64) {
	if e := h.entries[handle]; e != nil {
		h.take(handle)
		h.free(e)
	}
	delete(h.committing, handle)
	if h.slowFrames > 0 && len(h.cancelled) < maxHandles {
		h.cancelled[handle] = true
	}
}

// releaseAll frees all of the session's memory. The client must be fenced by then.
func (h *handles) releaseAll() {
	for handle := range h.entries {
		h.release(handle)
	}
}

// endTransfer undoes one increment of an entry's transfers, and frees the entry if it was released meanwhile.
func (h *handles) endTransfer(e *entry) {
	e.transfers--
	if e.released && e.transfers == 0 {
		h.count(e, -1)
		h.free(e)
	}
}

// free frees an entry that has no handle.
func (h *handles) free(e *entry) {
	e.relay.stop()
	switch {
	case e.transfers > 0:
		e.released, e.shortLived = true, true
		h.count(e, 1)
	case e.reserved:
		e.reservation.Abort()
	case e.window != nil:
		h.node.windows.release(e.window)
	default:
		e.pinned.Unpin()
	}
}

const (
	// maxHandles bounds one session's reservations, views, streams and pinned reads.
	maxHandles = 1 << 16
	// Sessions with shared memory get no more views or reservations while 1/quarantineDivisor of the memory is quarantined.
	quarantineDivisor = 2
)

// errTooManyReads has the client finish the reads that it has pinned, and then ask again.
var errTooManyReads = request.RetryError("this session's reads under way have reached its limit of held memory; see --max-held")

// checkPin applies the limits to the pin of a get. The limit on quarantine is only for views, so that a stopped client cannot
// make values unreadable.
func (h *handles) checkPin(e *entry, want request.Want) error {
	u, size := h.usageOf(e), uint64(len(e.pinned.Value))
	if u.refs[e.pinned.ValueAddr] > 0 {
		size = 0
	}
	if err := h.checkSessionLimits(u, size); err != nil || want != request.WantView {
		return err
	}
	return h.checkQuarantine()
}

// checkReservation applies the limits on memory to a new reservation or window. It does not check quotas.
func (h *handles) checkReservation(size uint64) error {
	return cmp.Or(h.checkSessionLimits(&h.longLived, size), h.checkQuarantine())
}

// checkSessionLimits checks that the session may have one more handle, and size more bytes in a usage.
func (h *handles) checkSessionLimits(u *usage, size uint64) error {
	switch {
	case len(h.entries) >= maxHandles:
		return h.session.refuse(monitor.RefusedHandles,
			fmt.Errorf("%w: a session may have %d views, streams and reservations at once", kvstore.ErrFull, maxHandles))
	case h.mayGrow(u, size):
		return nil
	case u == &h.shortLived:
		return errTooManyReads
	default:
		return h.session.refuse(monitor.RefusedHeldBytes, fmt.Errorf(
			"%w: this session holds %s in views, streams and reservations, and its limit is %s; release some, or see --max-held",
			kvstore.ErrFull, humanize.IBytes(uint64(u.bytes)), humanize.IBytes(uint64(h.byteLimit()))))
	}
}

// mayGrow reports whether a usage may have size more bytes. An empty one always may, so that no value is too large to read or write.
func (h *handles) mayGrow(u *usage, size uint64) bool {
	limit := h.byteLimit()
	return h.session.grant.Role == auth.Node || limit == 0 || u.bytes == 0 || u.bytes <= limit && size <= uint64(limit-u.bytes)
}

// byteLimit returns the limit of each usage, or 0 for none.
func (h *handles) byteLimit() int64 {
	if h.session.grant.Limited() {
		return cmp.Or(h.node.config.MaxHeld, h.node.config.Memory/2)
	}
	return h.node.config.MaxHeld
}

// checkQuarantine refuses a session with shared memory while too much is quarantined. Only such a session could add to that for
// long, since the node fences the others itself.
func (h *handles) checkQuarantine() error {
	quarantined, limit := h.node.sessions.quarantinedBytes.Load(), h.node.config.Memory/quarantineDivisor
	if quarantined < limit || h.session.process.Load() == nil {
		return nil
	}
	return h.session.refuse(monitor.RefusedQuarantine, fmt.Errorf(
		"%w: %s is quarantined for stopped clients, and the limit is %s; resume or end those that `rdram status` names",
		kvstore.ErrFull, humanize.IBytes(uint64(quarantined)), humanize.IBytes(uint64(limit))))
}

// checkQuota refuses to reserve for a value that is larger than its prefix's quota. It could never be committed, and would
// take memory from others meanwhile.
func (h *handles) checkQuota(key string, size uint64) error {
	if m := h.node.replicator.Map(); m != nil {
		for _, p := range m.Policies {
			if p.Quota > 0 && size > uint64(p.Quota) && strings.HasPrefix(key, p.Prefix) {
				return fmt.Errorf("%w: a value of %s is larger than the quota of %s for prefix %.200q",
					kvstore.ErrFull, humanize.IBytes(size), humanize.IBytes(uint64(p.Quota)), p.Prefix)
			}
		}
	}
	return nil
}
