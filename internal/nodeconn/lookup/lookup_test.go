package lookup

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// run drives one lookup and returns how it ended, the value, and its round trips.
func run(table *Table, key string, read func(addr uint64, buf []byte)) (end Step, value []byte, trips int) {
	var l Lookup
	for step := l.Start(table, key); trips < 10_000; trips++ {
		switch step {
		case Read:
			read(l.Addr, l.Buf)
			step = l.Advance()
		case Found:
			if small, ok := l.Value(); ok {
				return Found, small, trips
			}
			value = make([]byte, l.Info().Size)
			read(l.ValueAddr(), value)
			step = l.Confirm()
		case Confirmed:
			return Found, value, trips
		default:
			return step, nil, trips
		}
	}
	panic("the lookup does not end")
}

func plain(space []byte) func(uint64, []byte) {
	return func(addr uint64, buf []byte) { copy(buf, space[addr:addr+uint64(len(buf))]) }
}

func TestEveryKeyIsFoundFromAStaleTable(t *testing.T) {
	space := make([]byte, 16<<20)
	e := memtable.New(space)
	for i := range 50_000 {
		if err := put(e, fmt.Sprint(i), fmt.Append(nil, "v", i), nil); err != nil {
			t.Fatal(err)
		}
		if i%5 != 0 {
			continue
		}
		key := fmt.Sprint(i * 7 % (i + 1) / 2)
		if end, value, _ := run(NewTable(e.Geometry(), 1, false), key, plain(space)); end != Found || string(value) != "v"+key {
			t.Fatalf("key %s of %d: step %d, value %q", key, i, end, value)
		}
		if end, _, _ := run(NewTable(e.Geometry(), 1, false), "no"+key, plain(space)); end != Missing {
			t.Fatalf("absent key: step %d", end)
		}
	}
}

func TestARememberedSmallRecordCostsOneRead(t *testing.T) {
	space := make([]byte, 1<<20)
	e := memtable.New(space)
	table := NewTable(e.Geometry(), 1, true)
	for i, want := range []struct {
		put   string
		value string
		trips int
	}{{"a", "a", 2}, {"", "a", 1}, {"b", "b", 3}, {"", "b", 1}} {
		if want.put != "" {
			_ = put(e, "k", []byte(want.put), nil)
		}
		if _, value, trips := run(table, "k", plain(space)); string(value) != want.value || trips != want.trips {
			t.Errorf("get %d: %q in %d reads, want %+v", i, value, trips, want)
		}
	}
}

// Writes, moves and splits happen between reads and in the middle of them, and
// the pieces of a read arrive in any order. The result must still be a state
// that the key was in during the lookup.
func TestLookupSurvivesAnyInterleaving(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		space := make([]byte, 32*layout.SegmentSize)
		e := memtable.New(space)
		table := NewTable(e.Geometry(), 1, rng.IntN(2) == 0)
		states := [][]byte{nil}
		serial := 0
		disturb := func() {
			serial++
			key := fmt.Sprint("k", rng.IntN(4))
			value := bytes.Repeat(fmt.Appendf(nil, "%8d", serial), 1+rng.IntN(1<<rng.IntN(14)))
			var err error
			switch rng.IntN(8) {
			case 0:
				value = nil
				e.Delete(key, false)
			case 1, 2:
				for i := range 10 {
					_ = put(e, fmt.Sprint(serial%400, "/", i), nil, nil)
				}
				return
			default:
				err = put(e, key, value, nil)
			}
			if key == "k0" && err == nil {
				states = append(states, value)
			}
		}
		for range 300 {
			states = states[len(states)-1:]
			end, value, _ := run(table, "k0", func(addr uint64, buf []byte) {
				cut := rng.IntN(len(buf)/8+1) * 8
				halves := [][2]int{{0, cut}, {cut, len(buf)}}
				for _, i := range rng.Perm(2) {
					for rng.IntN(3) == 0 {
						disturb()
					}
					copy(buf[halves[i][0]:halves[i][1]], space[addr+uint64(halves[i][0]):])
				}
			})
			if end != Ask && !slices.ContainsFunc(states, func(s []byte) bool { return bytes.Equal(s, value) }) {
				t.Fatalf("step %d with %d bytes %.16q, which the key never held", end, len(value), value)
			}
		}
	})
}

// FuzzRemoteLayout damages a real node's memory, and may forge the checksums
// over the damage. A lookup must end, and read only within the space.
func FuzzRemoteLayout(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 0, 0, 0, 0, 9}, []byte{}, true)
	f.Add(bytes.Repeat([]byte{0xff}, 128), []byte{}, true)
	f.Add([]byte{}, append(make([]byte, 16), 0xff, 0xff, 0xff), true)
	f.Add([]byte{1}, bytes.Repeat([]byte{0x55}, 64), false)
	space := make([]byte, 8*layout.SegmentSize)
	e := memtable.New(space)
	g := e.Geometry()
	for key, size := range map[string]int{"small": 10, "medium": 1000, "large": 5000} {
		if err := put(e, key, make([]byte, size), []byte("m")); err != nil {
			f.Fatal(err)
		}
	}
	f.Fuzz(func(t *testing.T, bucketDamage, recordDamage []byte, forge bool) {
		for _, key := range []string{"small", "medium", "large", "absent"} {
			run(NewTable(g, 1, true), key, func(addr uint64, buf []byte) {
				if addr+uint64(len(buf)) > g.Size {
					t.Fatalf("read of %d bytes at %d is outside the space", len(buf), addr)
				}
				copy(buf, space[addr:])
				isBucket := len(buf) == layout.BucketSize
				damage := map[bool][]byte{true: bucketDamage, false: recordDamage}[isBucket]
				for i := range min(len(buf), len(damage)) {
					buf[i] ^= damage[i]
				}
				if forge && isBucket {
					g.Sign((*layout.Bucket)(buf), addr)
				} else if forge && g.Fits(buf, addr) {
					g.Seal(buf, addr, 1)
				}
			})
		}
	})
}

// lastAttempt lets a reservation move as many records as it needs to, which depends on the memtable's random seed.
var lastAttempt = memtable.Attempt{Last: true, MayWait: true}

func put(e *memtable.Table, key string, value, meta []byte) error {
	r, err := e.Reserve(key, uint64(len(value)), meta, lastAttempt)
	if err != nil {
		return err
	}
	e.Commit(&r, &kvstore.Info{Size: int64(copy(r.Value, value)), Generation: generations.Next(time.Now())}, false)
	return nil
}

// Between any two reads, a key that lies past its home may leave for the disk, and even come back with its home's mark gone.
func TestAKeyThatSpillsDuringItsLookupIsNeverMissing(t *testing.T) {
	space := make([]byte, 32*layout.SegmentSize)
	e := memtable.New(space)
	const keys = 1300
	for i := range keys {
		_ = put(e, fmt.Sprint(i), nil, nil)
	}
	var passed int
	for i := range keys {
		key, reads := fmt.Sprint(i), 0
		end, _, _ := run(NewTable(e.Geometry(), 1, false), key, func(addr uint64, buf []byte) {
			reads++
			switch reads {
			case 2:
				found, _ := e.Stat(key)
				e.MarkSaved(key, found.Generation)
				e.Spill(key)
				if len(buf) == layout.BucketSize {
					passed++
				}
			case 3:
				_ = put(e, key, nil, nil)
				e.BeginMarkRebuild()
				e.EndMarkRebuild()
			}
			copy(buf, space[addr:])
		})
		if end == Missing {
			t.Fatalf("key %s was missing", key)
		}
	}
	if passed == 0 {
		t.Error("no key lay past its home")
	}
}

var generations = request.Generations{Incarnation: 1}

// sameTag returns another key that has key's home and tag in an index of one segment.
func sameTag(g layout.Geometry, key string) string {
	want := g.Hash(key)
	for other := make([]byte, 8); ; binary.LittleEndian.PutUint64(other, binary.LittleEndian.Uint64(other)+1) {
		if h := g.HashBytes(other); h.Tag() == want.Tag() && h.Bucket(0) == want.Bucket(0) {
			return string(other)
		}
	}
}

// While the reader reads a slot's record, that is another key's with the same tag. Before and after, the slot has the same
// bytes, and points to the reader's key.
func TestAKeyThatLeavesItsAddressAndReturnsIsNeverMissing(t *testing.T) {
	space := make([]byte, 64*layout.SegmentSize)
	e := memtable.New(space)
	const key = "8 bytes."
	other := sameTag(e.Geometry(), key)
	_ = put(e, key, []byte("old"), nil)
	var addrs []uint64
	end, _, _ := run(NewTable(e.Geometry(), 1, false), key, func(addr uint64, buf []byte) {
		addrs = append(addrs, addr)
		if len(addrs) != 2 {
			copy(buf, space[addr:])
			return
		}
		_ = put(e, key, []byte("mid"), nil)
		_ = put(e, other, []byte("its"), nil)
		copy(buf, space[addr:])
		if got := layout.Record(buf).Key(); string(got) != other {
			t.Fatalf("the key's address was taken by %q", got)
		}
		e.Delete(other, false)
		_ = put(e, key, []byte("new"), nil)
	})
	if end != Found || addrs[len(addrs)-1] != addrs[1] {
		t.Errorf("step %d after reads of %d", end, addrs)
	}
}

// A value of any form may be read apart from its record, for example into a device. While that happens the key is spilled,
// and comes back to the same address with the same generation.
func TestAValueThatLeavesAndReturnsIsNotConfirmed(t *testing.T) {
	for _, size := range []int{100, 1000, 10_000} {
		space := make([]byte, 64*layout.SegmentSize)
		e := memtable.New(space)
		info := kvstore.Info{Size: int64(size), Generation: generations.Next(time.Now())}
		load := func() {
			r, _ := e.Reserve("k", uint64(size), nil, lastAttempt)
			clear(r.Value)
			e.Commit(&r, &info, true)
		}
		confirm := func(disturb func()) (Step, uint64) {
			var l Lookup
			step := l.Start(NewTable(e.Geometry(), 1, false), "k")
			for ; step == Read; step = l.Advance() {
				copy(l.Buf, space[l.Addr:])
			}
			addr := l.ValueAddr()
			disturb()
			l.Confirm()
			copy(l.Buf, space[l.Addr:])
			return l.Advance(), addr
		}
		reload := func() {
			e.Spill("k")
			load()
		}
		// The first commit teaches the table how much room such a record needs.
		load()
		reload()
		reload()
		disturbed, before := confirm(reload)
		calm, after := confirm(func() {})
		if disturbed == Confirmed || calm != Confirmed || before != after {
			t.Errorf("%d bytes: steps %d at %d, and %d at %d", size, disturbed, before, calm, after)
		}
	}
}
