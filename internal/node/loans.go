package node

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// loans is the size of some holds. A value counts once, however many it has.
type loans struct {
	bytes int64
	holds map[uint64]int
}

func (all *loans) add(l *hold) {
	if all.holds == nil {
		all.holds = map[uint64]int{}
	}
	if all.holds[l.addr()]++; all.holds[l.addr()] == 1 {
		all.bytes += int64(len(l.bytes()))
	}
}

func (all *loans) remove(l *hold) {
	if all.holds[l.addr()]--; all.holds[l.addr()] == 0 {
		delete(all.holds, l.addr())
		all.bytes -= int64(len(l.bytes()))
	}
}

func (h *handler) loansOf(l *hold) *loans {
	if l.brief {
		return &h.brief
	}
	return &h.lasting
}

// keep and take are the only ways in and out of the holds.
func (h *handler) keep(handle uint64, l *hold) {
	h.holds[handle] = l
	h.loansOf(l).add(l)
	h.held.Store(h.brief.bytes + h.lasting.bytes)
}

func (h *handler) take(handle uint64) {
	l := h.holds[handle]
	delete(h.holds, handle)
	h.loansOf(l).remove(l)
	h.held.Store(h.brief.bytes + h.lasting.bytes)
}

// heldLimit is 0 for none.
func (h *handler) heldLimit() int64 {
	switch c := &h.node.config; {
	case h.grant.Role == auth.Node:
		return 0
	case h.grant.Limited():
		return cmp.Or(c.MaxHeld, c.Memory/2)
	default:
		return c.MaxHeld
	}
}

// errReadsHeld has the client finish the reads that it has pinned, and then ask again.
var errReadsHeld = request.RetryError("this session's reads under way have reached its limit of held memory; see --max-held")

// mayHold applies the limits to one more hold, or to more bytes, beside those of others.
func (h *handler) mayHold(others int64, size uint64, brief bool) error {
	switch limit := h.heldLimit(); {
	case len(h.holds) >= maxHolds:
		return h.refuse(refusedHolds, fmt.Errorf("%w: a session may have %d views, streams and reservations at once", kvstore.ErrFull, maxHolds))
	case limit == 0 || others == 0 || others <= limit && size <= uint64(limit-others):
	case brief:
		return errReadsHeld
	default:
		return h.refuse(refusedHeldBytes, fmt.Errorf("%w: this session holds %s in views, streams and reservations, and its limit is %s; release some, or see --max-held",
			kvstore.ErrFull, humanize.IBytes(uint64(others)), humanize.IBytes(uint64(limit))))
	}
	return nil
}

func (h *handler) checkQuarantine() error {
	limit := h.node.config.Memory / quarantineShare
	if quarantined := h.node.quarantined.Load(); quarantined >= limit && h.process.Load() != nil {
		return h.refuse(refusedQuarantine, fmt.Errorf("%w: %s is quarantined for stopped clients, and the limit is %s; resume or end those that `rdram status` names",
			kvstore.ErrFull, humanize.IBytes(uint64(quarantined)), humanize.IBytes(uint64(limit))))
	}
	return nil
}

// checkQuota keeps a value that could never be committed from taking others' room meanwhile.
func (h *handler) checkQuota(key string, size uint64) error {
	if m := h.node.replicator.Map(); m != nil {
		for _, p := range m.Policies {
			if p.Quota > 0 && size > uint64(p.Quota) && strings.HasPrefix(key, p.Prefix) {
				return fmt.Errorf("%w: a value of %s is larger than the quota of %s for prefix %.200q", kvstore.ErrFull, humanize.IBytes(size), humanize.IBytes(uint64(p.Quota)), p.Prefix)
			}
		}
	}
	return nil
}

// mayPin applies the limits to a get's pin. The cap on quarantine is for views alone, so that a stuck client cannot make values unreadable.
func (h *handler) mayPin(l *hold, want request.Want) error {
	all, size := h.loansOf(l), uint64(len(l.bytes()))
	if all.holds[l.addr()] > 0 {
		size = 0
	}
	if err := h.mayHold(all.bytes, size, l.brief); err != nil || want != request.WantView {
		return err
	}
	return h.checkQuarantine()
}

// wipe keeps the bytes of other keys' old values from a session that could read them, or commit them unwritten.
func (h *handler) wipe(room []byte) {
	if h.grant.Limited() {
		clear(room)
	}
}
