package alloc

import (
	"bytes"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

type failer interface{ Fatalf(string, ...any) }

// The blocks of the tests have a prefix, which is also their head.
const testPrefix, testShards = 12, 3

// tracker owns a pool's blocks and knows what each must contain.
type tracker struct {
	t      failer
	pool   *Pool
	blocks map[uint64]*tracked
	// moving is the block that the pool is moving, if any.
	moving  *tracked
	onPause func()
	serial  byte
}

type tracked struct {
	shard  *Shard
	n      uint64
	fill   byte
	pinned bool
	freed  bool
}

func newTracker(t failer, size int) *tracker {
	k := &tracker{t: t, blocks: map[uint64]*tracked{}}
	k.pool = NewPool(make([]byte, size), testPrefix, testShards, k)
	return k
}

func (k *tracker) Detach(m Move) Body {
	k.moving = k.blocks[m.From]
	if k.moving.pinned || k.moving.shard.number != m.Shard {
		k.t.Fatalf("block %d is being moved in shard %d, and is tracked as %+v", m.From, m.Shard, k.moving)
	}
	return Body{m.From, m.To, k.moving.n}
}

func (k *tracker) MoveHead(m Move) {
	copy(k.pool.bytes[m.To-testPrefix:], k.pool.bytes[m.From-testPrefix:m.From])
	delete(k.blocks, m.From)
	k.blocks[m.To] = k.moving
}

func (k *tracker) Attach(m Move) {
	k.checkContents(m.To, k.moving)
	k.moving = nil
}

func (k *tracker) Pause() {
	if k.onPause != nil {
		k.onPause()
	}
}

// nextShard spreads the blocks over the shards.
func (k *tracker) nextShard() *Shard { return k.pool.Shard(int(k.serial) % testShards) }

func (k *tracker) fill(s *Shard, addr, n uint64) {
	k.serial++
	k.blocks[addr] = &tracked{shard: s, n: n, fill: k.serial, pinned: true}
	copy(k.pool.bytes[addr-testPrefix:], bytes.Repeat([]byte{k.serial}, int(testPrefix+n)))
}

func (k *tracker) add(n uint64) (addr uint64, err error) {
	s := k.nextShard()
	addr, ok := k.pool.Alloc(s, n)
	if !ok {
		addr, err = k.pool.Compact(s, n, true)
	}
	if err == nil {
		k.fill(s, addr, n)
		k.unpin(addr)
	}
	return addr, err
}

// locked calls a method of a shard under its lock.
func locked(s *Shard, method func(*Shard, uint64), addr uint64) {
	s.Lock()
	defer s.Unlock()
	method(s, addr)
}

func (k *tracker) pin(addr uint64) {
	locked(k.blocks[addr].shard, (*Shard).Pin, addr)
	k.blocks[addr].pinned = true
}

func (k *tracker) unpin(addr uint64) {
	locked(k.blocks[addr].shard, (*Shard).Unpin, addr)
	k.blocks[addr].pinned = false
	if k.blocks[addr].freed {
		delete(k.blocks, addr)
	}
}

func (k *tracker) free(addr uint64) {
	locked(k.blocks[addr].shard, (*Shard).Free, addr)
	k.blocks[addr].freed = true
	if !k.blocks[addr].pinned {
		delete(k.blocks, addr)
	}
}

func (k *tracker) checkContents(addr uint64, b *tracked) {
	if got := bytes.Count(k.pool.bytes[addr-testPrefix:addr+b.n], []byte{b.fill}); got != int(testPrefix+b.n) {
		k.t.Fatalf("block %d keeps %d of its %d bytes", addr, got, testPrefix+b.n)
	}
}

func (k *tracker) check() {
	p := k.pool
	var used, pinned, listable uint64
	previous := p.bottom - grain
	for block := p.bottom; ; previous, block = block, block+p.size(block) {
		if p.below(block) != previous {
			k.t.Fatalf("below block %d is %d, want %d", block, p.below(block), previous)
		}
		if block == p.top {
			break
		}
		size := p.size(block)
		addr := p.addrOf(block, size)
		b := k.blocks[addr]
		switch {
		case p.state(block) == free && (b != nil || p.state(previous) == free):
			k.t.Fatalf("free block %d is in use, or follows another", block)
		case p.state(block) == free && size >= minListed:
			listable++
		case p.state(block) == free:
		case b == nil && p.shards[p.shardNumber(block)].spares.find(block, size) != nil:
		default:
			if b == nil || b.pinned != p.inTheWay(block) || size != p.blockSize(b.n) || addr%grain != 0 || p.Size(addr) != size {
				k.t.Fatalf("block %d of %d bytes, state %d, is tracked as %+v", block, size, p.state(block), b)
			}
			k.checkContents(addr, b)
			used += size
			if b.pinned {
				pinned += size
			}
		}
	}
	for _, head := range p.heads {
		for block := head; block != 0; block = p.word(block + nextLink) {
			listable--
		}
	}
	if s := p.Stats(); listable != 0 || s.Used != used || s.Pinned != pinned || s.Blocks != uint64(len(k.blocks)) {
		k.t.Fatalf("%d blocks unlisted; stats %+v, want used %d, pinned %d, %d blocks", listable, s, used, pinned, len(k.blocks))
	}
}

// disturb does what others may do at any time, pauses included.
func (k *tracker) disturb(rng *rand.Rand, spare uint64) {
	addrs := slices.Sorted(maps.Keys(k.blocks))
	if len(addrs) == 0 {
		return
	}
	switch addr := addrs[rng.IntN(len(addrs))]; {
	case addr == spare:
	case k.blocks[addr].pinned:
		k.unpin(addr)
		return
	case rng.IntN(12) == 0 && k.blocks[addr] != k.moving:
		k.pin(addr)
		if rng.IntN(2) == 0 {
			k.free(addr)
		}
	case rng.IntN(4) == 0:
		n := rng.Uint64N(300)
		if addr, ok := k.pool.Alloc(k.nextShard(), n); ok {
			k.fill(k.nextShard(), addr, n)
			k.unpin(addr)
		}
	default:
		k.free(addr)
	}
}

func TestPoolKeepsEveryBlockThroughRandomUse(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		// In the larger pool, some blocks are so long that they are copied without a lock.
		sizeBits := rapid.SampledFrom([]int{18, 21}).Draw(t, "size")
		k := newTracker(t, 1<<sizeBits)
		var growing uint64
		for range 400 {
			k.onPause = nil
			if rng.IntN(2) == 0 {
				k.onPause = func() {
					k.disturb(rng, growing)
					k.pool.work = pauseBytes - rng.Uint64N(4000)
				}
				k.pool.work = pauseBytes - rng.Uint64N(2000)
			}
			n := rng.Uint64N(1 << rng.IntN(sizeBits-1))
			undisturbed := k.onPause == nil && len(k.pool.allPins()) == 0
			var err error
			switch op := rng.IntN(20); {
			case op < 8:
				k.disturb(rng, 0)
			case op < 17:
				_, err = k.add(n)
			case op < 19:
				growing, err = k.add(n / 4)
				if err == nil {
					err = k.grow(growing, n)
				}
				growing = 0
			case rng.IntN(2) == 0:
				err = k.pool.Shrink(n/16&^(grain-1), rng.IntN(2) == 0)
			default:
				k.extendPool(rng.Uint64N(k.givenUp()+1) &^ (grain - 1))
			}
			if undisturbed && errors.Is(err, ErrObstructed) {
				t.Fatalf("obstructed with nothing pinned: %+v", k.pool.Stats())
			}
			k.check()
		}
	})
}

func (k *tracker) givenUp() uint64 { return uint64(len(k.pool.bytes)) - smallHeader - k.pool.top }

// extendPool first overwrites all bytes that the pool has given up, since the pool may assume nothing about them.
func (k *tracker) extendPool(n uint64) {
	copy(k.pool.bytes[k.pool.top+smallHeader:], bytes.Repeat([]byte{0xff}, int(k.givenUp())))
	k.pool.Extend(n)
}

func (k *tracker) grow(addr, n uint64) error {
	k.pin(addr)
	b := k.blocks[addr]
	to, err := k.pool.Grow(b.shard, addr, n, true, func(from, to uint64) {
		copy(k.pool.bytes[to-testPrefix:], k.pool.bytes[from-testPrefix:from+b.n])
	})
	if err != nil {
		k.unpin(addr)
		return err
	}
	k.checkContents(to, b)
	if k.blocks[addr] == b {
		delete(k.blocks, addr)
	}
	k.pool.Trim(b.shard, to, n-n/8)
	k.fill(b.shard, to, n-n/8)
	k.unpin(to)
	return nil
}

func (k *tracker) mustAdd(n uint64) uint64 {
	addr, err := k.add(n)
	if err != nil {
		k.t.Fatalf("add %d bytes: %v", n, err)
	}
	return addr
}

const hugeBlock = 8 << 20

func TestPoolMovesAndGrowsLargeBlocks(t *testing.T) {
	k := newTracker(t, 3*hugeBlock)
	first := k.mustAdd(hugeBlock / 2)
	k.mustAdd(hugeBlock + 5)
	k.free(first)
	second := k.mustAdd(hugeBlock * 7 / 4)
	k.check()
	if err := k.grow(second, hugeBlock*15/8); err != nil {
		t.Fatal(err)
	}
	k.check()
}

func TestAnExtensionJoinsTheFreeBlockBelowIt(t *testing.T) {
	for _, size := range []int{1 << 20, 2 * hugeBlock} {
		k := newTracker(t, size)
		capacity := k.pool.Stats().Capacity
		err := k.pool.Shrink(uint64(size/4), true)
		if err != nil {
			t.Fatal(err)
		}
		k.extendPool(k.givenUp() &^ (grain - 1))
		k.check()
		_, ok := k.pool.Alloc(k.nextShard(), capacity-testPrefix-largeHeader-wordSize)
		if !ok {
			t.Errorf("a pool of %d bytes is not one free block again: %+v", size, k.pool.Stats())
		}
	}
}

func TestPoolSaysWhyABlockDoesNotFit(t *testing.T) {
	k := newTracker(t, 1<<20)
	first := k.mustAdd(500 << 10)
	middle := k.mustAdd(100)
	k.free(first)
	k.pin(middle)
	if _, err := k.add(700 << 10); !errors.Is(err, ErrObstructed) {
		t.Fatalf("with a pinned block in the middle: %v, want ErrObstructed", err)
	}
	k.unpin(middle)
	k.mustAdd(700 << 10)
	if _, err := k.add(700 << 10); !errors.Is(err, ErrNoMemory) {
		t.Fatalf("past the capacity: %v, want ErrNoRoom", err)
	}
	k.check()
}

func TestAShardReusesItsOwnBlocksWithoutThePool(t *testing.T) {
	k := newTracker(t, 8<<20)
	s := k.pool.Shard(0)
	addr, _ := k.pool.Alloc(s, 100)
	locked(s, (*Shard).Unpin, addr)
	locked(s, (*Shard).Free, addr)
	// If any of these calls took the pool's lock, it would never return.
	k.pool.mu.Lock()
	again, _ := k.pool.Alloc(s, 100)
	locked(s, (*Shard).Free, again)
	locked(s, (*Shard).Unpin, again)
	k.pool.mu.Unlock()
	if again != addr {
		t.Errorf("block %d was freed, and block %d was allocated", addr, again)
	}
	k.mustAdd(k.pool.Stats().Capacity - testPrefix - largeHeader - wordSize)
	k.check()
}

func TestACallThatMayNotWaitLeavesLongCompactionsToOthers(t *testing.T) {
	k := newTracker(t, 8<<20)
	first := k.mustAdd(3 << 20)
	k.mustAdd(2 << 20)
	k.free(first)
	if _, err := k.pool.Compact(k.nextShard(), 5<<20, false); !errors.Is(err, ErrWouldWait) || k.pool.Stats().Moved != 0 {
		t.Errorf("a long compaction gave %v, with %+v", err, k.pool.Stats())
	}
	var during error
	k.onPause = func() { _, during = k.pool.Compact(k.nextShard(), 100, false) }
	k.mustAdd(5 << 20)
	if !errors.Is(during, ErrWouldWait) {
		t.Errorf("a compaction during another gave %v", during)
	}
}

func TestACallThatMayNotWaitMovesLittle(t *testing.T) {
	calls := map[string]func(k *tracker, mayWait bool) error{
		"Shrink": func(k *tracker, mayWait bool) error { return k.pool.Shrink(maxQuickBlock/2, mayWait) },
		"Compact": func(k *tracker, mayWait bool) error {
			_, err := k.pool.Compact(k.nextShard(), maxQuickBlock/2, mayWait)
			return err
		},
	}
	for name, call := range calls {
		// The holes are small, and so far apart that gathering them moves most of the pool.
		for _, apart := range []uint64{pauseBytes * 3 / 4, 2 * maxQuickWork} {
			holes := 8 * maxQuickWork / apart
			hole := maxQuickBlock * 5 / 8 / holes
			k := newTracker(t, int(holes*(apart+hole+128)))
			var freed []uint64
			for range holes {
				freed = append(freed, k.mustAdd(hole))
				k.mustAdd(apart)
			}
			for _, addr := range freed {
				k.free(addr)
			}
			if err := call(k, false); !errors.Is(err, ErrWouldWait) || k.pool.Stats().Moved > maxQuickWork {
				t.Errorf("%s with holes %d bytes apart gave %v, with %+v", name, apart, err, k.pool.Stats())
			}
			k.check()
			if err := call(k, true); err != nil {
				t.Errorf("%s with holes %d bytes apart gave %v, though it may wait", name, apart, err)
			}
		}
	}
}

func TestACopyInPiecesMayOverlapEitherWay(t *testing.T) {
	const length = 2*pieceBytes + 100
	for _, body := range []Body{{From: 0, To: 24, Length: length}, {From: 24, To: 0, Length: length}} {
		p := newTracker(t, 3*pieceBytes).pool
		_, _ = rand.NewChaCha8([32]byte{}).Read(p.bytes) // never fails
		want := bytes.Clone(p.bytes)
		copy(want[body.To:], want[body.From:][:length])
		p.Copy(body)
		if !bytes.Equal(p.bytes, want) {
			t.Errorf("%+v left the wrong bytes", body)
		}
	}
}

func TestPinsAgreeWithAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		blocks := rapid.SampledFrom([]uint64{10, 3000}).Draw(t, "blocks")
		var table pinTable
		table.resize(minPinSlots)
		model := map[uint64]bool{}
		for step := range 20_000 {
			block := (1 + rng.Uint64N(blocks)) * grain
			if found := table.find(block); (found != nil) != model[block] || table.count != uint64(len(model)) {
				t.Fatalf("block %d has the entry %+v, among %d of %d", block, found, table.count, len(model))
			}
			// The table fills, and then empties.
			if step < 5000 && rng.IntN(4) > 0 {
				table.add(block, 1)
				model[block] = true
			} else if model[block] {
				table.remove(block)
				delete(model, block)
			}
		}
	})
}
