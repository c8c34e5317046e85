package alloc

import "runtime"

// An Owner moves the contents of blocks for a pool, and keeps track of them. It divides the contents into a head, which it
// needs in order to find the block, and a body. The pool may copy a long body without any lock, so that the head is all
// that others can use meanwhile.
//
// The first three methods are called in this order, under the lock of the block's shard. If the block is freed while its
// body is copied, the remaining calls are left out.
type Owner interface {
	// Detach turns away those who read the block without a lock, and says how to copy its body.
	Detach(m Move) Body
	// MoveHead copies the head, and points to it. It comes before the copy of the body if the block moves down, and after
	// it otherwise, so that neither overwrites the other.
	MoveHead(m Move)
	// Attach undoes Detach, at the new address.
	Attach(m Move)
	// Pause is called now and then during a compaction, with no lock held but Pool.compactor. It should let others run.
	Pause()
}

// Move has the shard of a block that moves, and its two addresses. The two places may overlap.
type Move struct {
	Shard    int
	From, To uint64
}

// Body is a range of the pool's bytes, and where it goes.
type Body struct{ From, To, Length uint64 }

const (
	// pauseBytes is about how much is moved between two pauses. A longer body is copied without a lock.
	pauseBytes = 128 << 10
	// To move a block takes about as long as to copy moveWork more bytes, and to look at one as long as walkWork.
	moveWork, walkWork = 512, 128
	// pieceBytes is the most that is copied without yielding. It is more than pauseBytes, so no copy yields under a lock.
	pieceBytes = 1 << 20
)

// lockMovable returns a block's shard, locked, if the block is used, not pinned, and within the budget to move. Otherwise
// it returns nil.
func (p *Pool) lockMovable(block uint64) *Shard {
	if p.state(block) != used || !p.mayDo(moveWork+p.size(block)) {
		return nil
	}
	s := &p.shards[p.shardNumber(block)]
	s.mu.Lock()
	if s.pins.find(block) != nil {
		s.mu.Unlock()
		return nil
	}
	return s
}

// inTheWay reports whether a block is neither free nor movable just now.
func (p *Pool) inTheWay(block uint64) bool {
	if s := p.lockMovable(block); s != nil {
		s.mu.Unlock()
		return false
	}
	return p.state(block) != free
}

// moveUnlocking moves a block's contents. It needs the shard's lock too, and may release both locks if the block has more
// than pauseBytes. The caller must then have marked both places as in use. It sees to the final headers in any case.
func (p *Pool) moveUnlocking(s *Shard, to, from, size uint64) {
	p.work += moveWork
	if spare := s.spares.find(from, size); spare != nil {
		*spare = to
		return
	}
	p.moved += size
	m := Move{Shard: s.number, From: p.addrOf(from, size), To: p.addrOf(to, size)}
	body := p.owner.Detach(m)
	if to < from {
		p.owner.MoveHead(m)
	}
	if freed := p.copyUnlocking(s, body, min(to, from), size); freed {
		s.keepSpare(to, size)
		return
	}
	if to > from {
		p.owner.MoveHead(m)
	}
	p.owner.Attach(m)
}

// copyUnlocking copies the body of the block whose head is at block, and reports whether the block was freed meanwhile.
func (p *Pool) copyUnlocking(s *Shard, body Body, block, size uint64) (freed bool) {
	p.work += size
	if size <= pauseBytes {
		p.Copy(body)
		return false
	}
	s.pin(block, size)
	s.moving = p.addrOf(block, size)
	s.mu.Unlock()
	p.runUnlocking(func() {
		p.Copy(body)
		p.owner.Pause()
	})
	s.mu.Lock()
	freed = s.pins.find(block).freed
	s.pins.remove(block)
	s.moving = 0
	s.moved.Broadcast()
	return freed
}

// Copy copies a body, whose two places may overlap. It takes no lock. Go cannot preempt a copy, and all goroutines would wait
// for a long one whenever the garbage collector stops them. So Copy works in pieces, and yields between them.
func (p *Pool) Copy(body Body) {
	for done := uint64(0); done < body.Length; done += pieceBytes {
		if done > 0 {
			runtime.Gosched()
		}
		offset, length := done, min(pieceBytes, body.Length-done)
		if body.To > body.From {
			offset = body.Length - done - length // from the end, so that no piece overwrites a later one
		}
		copy(p.bytes[body.To+offset:], p.bytes[body.From+offset:][:length])
	}
}

// pauseUnlocking lets others use the pool, if enough work has been done since it last did.
func (p *Pool) pauseUnlocking() {
	if p.work >= pauseBytes {
		p.runUnlocking(p.owner.Pause)
	}
}

// runUnlocking releases mu while f runs.
func (p *Pool) runUnlocking(f func()) {
	p.budget.spent += p.work
	p.work = 0
	p.mu.Unlock()
	defer p.mu.Lock()
	f()
}
