package alloc

// maxQuickWork is the most work that a call which may not wait does, in bytes that take as long to copy.
const maxQuickWork = 4 << 20

// budget bounds the work of one compaction. A block that would cost too much to move is treated like a pinned one, so the
// compaction ends as it does when pins obstruct it. The zero budget has no limit.
type budget struct {
	limited bool
	// spent is the work up to the latest pause, and exceeded is whether some work has been refused.
	spent    uint64
	exceeded bool
}

// mayDo reports whether the compaction may do so much more work, and notes a refusal.
func (p *Pool) mayDo(work uint64) bool {
	if b := &p.budget; b.limited && b.spent+p.work+work > maxQuickWork {
		b.exceeded = true
		return false
	}
	return true
}

// obstruction returns the error of a compaction that could not gather enough, though enough is free.
func (p *Pool) obstruction() error {
	if p.budget.exceeded {
		return ErrWouldWait
	}
	return ErrObstructed
}
