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

// tracker owns a pool's blocks and knows what each must contain.
type tracker struct {
	t       failer
	pool    *Pool
	blocks  map[uint64]*tracked
	onPause func()
	serial  byte
}

type tracked struct {
	n      uint64
	fill   byte
	pinned bool
	freed  bool
}

func newTracker(t failer, size int) *tracker {
	k := &tracker{t: t, blocks: map[uint64]*tracked{}}
	k.pool = NewPool(make([]byte, size), k)
	return k
}

func (k *tracker) Moving(addr uint64) {
	if k.blocks[addr].pinned {
		k.t.Fatalf("pinned block %d is being moved", addr)
	}
}

func (k *tracker) Moved(from, to uint64) {
	b := k.blocks[from]
	delete(k.blocks, from)
	k.blocks[to] = b
}

func (k *tracker) Pause() {
	if k.onPause != nil {
		k.onPause()
	}
}

func (k *tracker) fill(addr, n uint64) {
	k.serial++
	k.blocks[addr] = &tracked{n: n, fill: k.serial, pinned: true}
	copy(k.pool.bytes[addr:], bytes.Repeat([]byte{k.serial}, int(n)))
}

func (k *tracker) add(n uint64) (uint64, error) {
	addr, err := k.pool.Compact(n)
	if err == nil {
		k.fill(addr, n)
		k.unpin(addr)
	}
	return addr, err
}

func (k *tracker) pin(addr uint64) {
	k.pool.Pin(addr)
	k.blocks[addr].pinned = true
}

func (k *tracker) unpin(addr uint64) {
	k.pool.Unpin(addr)
	k.blocks[addr].pinned = false
	if k.blocks[addr].freed {
		delete(k.blocks, addr)
	}
}

func (k *tracker) free(addr uint64) {
	k.pool.Free(addr)
	k.blocks[addr].freed = true
	if !k.blocks[addr].pinned {
		delete(k.blocks, addr)
	}
}

func (k *tracker) checkContents(addr uint64, b *tracked) {
	if got := bytes.Count(k.pool.bytes[addr:addr+b.n], []byte{b.fill}); got != int(b.n) {
		k.t.Fatalf("block %d keeps %d of its %d bytes", addr, got, b.n)
	}
}

func (k *tracker) check() {
	p := k.pool
	var used, pinned, listable uint64
	previous := uint64(bottom - grain)
	for block := uint64(bottom); ; previous, block = block, block+p.size(block) {
		if p.below(block) != previous {
			k.t.Fatalf("below block %d is %d, want %d", block, p.below(block), previous)
		}
		if block == p.top {
			break
		}
		size, b := p.size(block), k.blocks[block+headerSize]
		switch {
		case p.state(block) == free && (b != nil || p.state(previous) == free):
			k.t.Fatalf("free block %d is in use, or follows another", block)
		case p.state(block) == free && size >= minListed:
			listable++
		case p.state(block) != free:
			if b == nil || b.pinned != (p.state(block) == fixed) || size != blockSize(b.n) {
				k.t.Fatalf("block %d of %d bytes, state %d, is tracked as %+v", block, size, p.state(block), b)
			}
			k.checkContents(block+headerSize, b)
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
	case rng.IntN(12) == 0:
		k.pin(addr)
		if rng.IntN(2) == 0 {
			k.free(addr)
		}
	case rng.IntN(4) == 0:
		n := rng.Uint64N(300)
		if addr, ok := k.pool.Alloc(n); ok {
			k.fill(addr, n)
			k.unpin(addr)
		}
	default:
		k.free(addr)
	}
}

func TestPoolKeepsEveryBlockThroughRandomUse(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		k := newTracker(t, 256<<10)
		var growing uint64
		for range 400 {
			k.onPause = nil
			if rng.IntN(2) == 0 {
				k.onPause = func() { k.disturb(rng, growing) }
				k.pool.paused = k.pool.moved - pauseBytes + rng.Uint64N(2000)
			}
			n := rng.Uint64N(1 << rng.IntN(17))
			undisturbed := k.onPause == nil && len(k.pool.pins) == 0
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
				err = k.pool.Shrink(n / 16 &^ (grain - 1))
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

func (k *tracker) givenUp() uint64 { return uint64(len(k.pool.bytes)) - headerSize - k.pool.top }

// extendPool first overwrites all bytes that the pool has given up, since the pool may assume nothing about them.
func (k *tracker) extendPool(n uint64) {
	copy(k.pool.bytes[k.pool.top+headerSize:], bytes.Repeat([]byte{0xff}, int(k.givenUp())))
	k.pool.Extend(n)
}

func (k *tracker) grow(addr, n uint64) error {
	k.pin(addr)
	b := k.blocks[addr]
	to, err := k.pool.Grow(addr, n)
	if err != nil {
		k.unpin(addr)
		return err
	}
	k.checkContents(to, b)
	if k.blocks[addr] == b {
		delete(k.blocks, addr)
	}
	k.pool.Trim(to, n-n/8)
	k.fill(to, n-n/8)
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

func TestPoolMovesAndGrowsLargeBlocks(t *testing.T) {
	k := newTracker(t, 3*largeBlock)
	first := k.mustAdd(largeBlock / 2)
	k.mustAdd(largeBlock + 5)
	k.free(first)
	second := k.mustAdd(largeBlock * 7 / 4)
	k.check()
	if err := k.grow(second, largeBlock*15/8); err != nil {
		t.Fatal(err)
	}
	k.check()
}

func TestAnExtensionJoinsTheFreeBlockBelowIt(t *testing.T) {
	for _, size := range []int{1 << 20, 2 * largeBlock} {
		k := newTracker(t, size)
		capacity := k.pool.Stats().Capacity
		err := k.pool.Shrink(uint64(size / 4))
		if err != nil {
			t.Fatal(err)
		}
		k.extendPool(k.givenUp())
		k.check()
		_, ok := k.pool.Alloc(capacity - 2*grain)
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
