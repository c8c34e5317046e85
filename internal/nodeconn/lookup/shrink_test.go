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
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

type failer interface{ Fatalf(string, ...any) }

// node is a memtable whose index a test resizes, by adding and deleting keys that are numbers.
type node struct {
	*memtable.Table
	t       failer
	space   []byte
	numbers int
}

func newNode(t failer, segments int) *node {
	space := make([]byte, segments*layout.SegmentSize)
	return &node{Table: memtable.New(space), t: t, space: space}
}

func (n *node) put(key string, value []byte) {
	err := put(n.Table, key, value, nil)
	if err != nil {
		n.t.Fatalf("put %q: %v", key, err)
	}
}

// resize leaves the numbers below count as keys, and lets the index shrink.
func (n *node) resize(count int) {
	for ; n.numbers < count; n.numbers++ {
		n.put(fmt.Sprint(n.numbers), nil)
	}
	for ; n.numbers > count; n.numbers-- {
		n.Delete(fmt.Sprint(n.numbers-1), false)
	}
	n.Maintain()
}

// flood stores a value that takes nearly all free memory, and deletes it, which leaves its
// bytes in place. It writes word at every address that is a multiple of 8.
func (n *node) flood(word uint64) {
	pool := n.Stats().Pool
	free := pool.Capacity - pool.Used
	r, err := n.Reserve("flood", (free-256)&^7, nil, lastAttempt)
	if err != nil {
		n.t.Fatalf("reserve all free memory: %v", err)
	}
	copy(r.Value, bytes.Repeat(binary.LittleEndian.AppendUint64(nil, word), len(r.Value)/8))
	n.Commit(&r, &kvstore.Info{Size: int64(len(r.Value)), Generation: generations.Next(time.Now())}, false)
	n.Delete("flood", false)
}

func (n *node) table(remember bool) *Table { return NewTable(n.Geometry(), n.Segments(), remember) }

func TestATableThatIsTooLargeRecoversWithoutAsking(t *testing.T) {
	n := newNode(t, 256)
	n.resize(20_000)
	grown := n.Segments()
	for _, keys := range []int{5000, 1000, 100} {
		n.resize(keys)
		n.flood(1)
		shared := NewTable(n.Geometry(), grown, false)
		var trips int
		for i := range keys {
			for key, want := range map[string]Step{fmt.Sprint(i): Found, fmt.Sprint("no", i): Missing} {
				alone, _, _ := run(NewTable(n.Geometry(), grown, false), key, plain(n.space))
				together, _, reads := run(shared, key, plain(n.space))
				if alone != want || together != want {
					t.Fatalf("key %s of %d: steps %d and %d, want %d", key, keys, alone, together, want)
				}
				trips += reads
			}
		}
		// A hit takes two reads and a miss one, or a few more if they go past their home.
		if n.Segments() >= grown || trips > 4*keys {
			t.Errorf("%d hits and as many misses took %d reads, in %d of %d segments", keys, trips, n.Segments(), grown)
		}
	}
}

func TestATableTakesAnySizeThatAnIndexCanHave(t *testing.T) {
	table := NewTable(layout.Geometry{Size: 8 * layout.SegmentSize}, 6, false)
	for _, step := range []struct{ reported, want uint64 }{{0, 6}, {9, 6}, {2, 2}, {8, 8}} {
		table.Resize(step.reported)
		if table.segments.Load() != step.want {
			t.Errorf("after a report of %d segments the table has %d, want %d", step.reported, table.segments.Load(), step.want)
		}
	}
}

// A key lies past its home. After the reader has seen the home, the index shrinks and grows to
// the same shape, which moves the key into its home. The next bucket has the right depth, and no key.
func TestAKeyThatMovesHomeDuringItsLookupIsNeverMissing(t *testing.T) {
	for _, remember := range []bool{false, true} {
		n := newNode(t, 64)
		const full = 2680
		n.resize(full)
		var tried int
		for i := 0; i < 2000 && tried < 20; i++ {
			key, reads := fmt.Sprint("late", i), 0
			n.put(key, nil)
			end, _, _ := run(n.table(remember), key, func(addr uint64, buf []byte) {
				reads++
				if reads == 2 && len(buf) >= layout.BucketSize {
					tried++
					n.resize(0)
					n.resize(full)
				}
				copy(buf, n.space[addr:])
			})
			if end != Found {
				t.Fatalf("key %s: step %d", key, end)
			}
			n.Delete(key, false)
		}
		if tried == 0 {
			t.Error("no key lay past its home")
		}
	}
}

// While a reader is stopped before a large value's bytes, the value is deleted, and a user
// overwrites it, its header and its former slot, with the version that a plain count would have given.
func TestAUserCannotConfirmAValueThatIsGone(t *testing.T) {
	const keys = 6000
	for _, guess := range []uint64{0, keys, keys + 1, 32 * keys, 32 * (keys + 1)} {
		n := newNode(t, 64)
		n.resize(keys)
		key := "large"
		for n.Geometry().Hash(key).Segment(n.Segments()) < 2 {
			key += "+"
		}
		const size = 10_000
		n.put(key, make([]byte, size))
		end, _, _ := run(n.table(false), key, func(addr uint64, buf []byte) {
			if len(buf) == size {
				n.Delete(key, false)
				n.resize(0)
				n.flood(guess)
			}
			copy(buf, n.space[addr:])
		})
		if end != Missing {
			t.Errorf("with a guess of %d: step %d", guess, end)
		}
	}
}

// A reader may get a record's seal, be stopped, and get the rest of what it takes for a
// bucket after a user has stored the sealed bytes there.
func TestASealIsNoBucketsChecksum(t *testing.T) {
	g := layout.Geometry{Size: layout.SegmentSize, Seed: 1}
	const sealedFrom, signedFrom, headerAndKey = 10, 8, 22
	record := make(layout.Record, sealedFrom+layout.BucketSize-signedFrom)
	record.Init(layout.ShapeOf(1, 0, uint64(len(record)-headerAndKey)), "k", nil, 0)
	record.Finish(&kvstore.Info{}, 0)
	if record.Sealed() != len(record) {
		t.Fatalf("%d of the record's %d bytes are sealed", record.Sealed(), len(record))
	}
	for i := range layout.BucketsPerSegment {
		addr := g.BucketAddr(0, i)
		g.Seal(record, addr, 0)
		torn := layout.Bucket(slices.Concat(record[:signedFrom], record[sealedFrom:]))
		if g.Valid(&torn, addr) {
			t.Fatalf("a record's seal makes bucket %d valid", i)
		}
	}
}

// A merge rewrites the buckets of one segment in order, and then zeroes the other. It may
// make any progress between a lookup's reads.
func TestALookupInTheMiddleOfAMergeIsRight(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		n := newNode(t, 16)
		const keys = 672
		n.resize(3 * keys)
		n.resize(keys + 1)
		n.Delete(fmt.Sprint(keys), false)
		before := slices.Clone(n.space)
		n.Maintain()
		if n.Segments() != 1 {
			t.Fatalf("%d segments are left, want 1", n.Segments())
		}
		g := n.Geometry()
		space := make([]byte, len(before))
		for range 100 {
			copy(space, before)
			done := 0
			read := func(addr uint64, buf []byte) {
				for range min(rng.IntN(100), 2*layout.BucketsPerSegment-done) {
					at := g.BucketAddr(uint64(done/layout.BucketsPerSegment), done%layout.BucketsPerSegment)
					copy(space[at:at+layout.BucketSize], n.space[at:])
					done++
				}
				copy(buf, space[addr:])
			}
			number := rng.IntN(2 * keys)
			end, _, _ := run(NewTable(g, 1+rng.Uint64N(2), rng.IntN(2) == 0), fmt.Sprint(number), read)
			if end == Missing && number < keys || end == Found && number >= keys {
				t.Fatalf("key %d of %d: step %d", number, keys, end)
			}
		}
	})
}

// The index shrinks, values take its memory, and it grows again, between reads and in the
// middle of them. The result must still be a state that the key was in during the lookup.
func TestLookupSurvivesAnyResizing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		n := newNode(t, 48)
		// Few sizes make the index return to the same shape often.
		sizes := []int{0, 1200, 2600, 2600, 5200}
		n.resize(sizes[rng.IntN(len(sizes))])
		var key string
		var states [][]byte
		var cold bool
		serial := 0
		write := func() {
			serial++
			value := bytes.Repeat(fmt.Appendf(nil, "%8d", serial), 1+rng.IntN(2)*1000)
			n.put(key, value)
			states, cold = append(states, value), false
		}
		disturb := func() {
			switch rng.IntN(10) {
			case 0:
				write()
			case 1:
				if !cold {
					n.Delete(key, false)
					states = append(states, nil)
				}
			case 2:
				summary, _ := n.Stat(key)
				n.MarkSaved(key, summary.Generation)
				cold = n.Spill(key) || cold
			case 3, 4:
				n.flood(rng.Uint64N(4))
			case 5, 6:
				former := n.numbers
				n.resize(0)
				n.resize(former)
			default:
				n.resize(sizes[rng.IntN(len(sizes))])
			}
		}
		table := n.table(rng.IntN(2) == 0)
		for round := range 20 {
			if round%4 == 0 {
				n.Delete(key, false)
				key = fmt.Sprint("k", round)
				write()
			}
			states = states[len(states)-1:]
			if rng.IntN(2) == 0 {
				table.Resize(1 + rng.Uint64N(6))
			}
			end, value, _ := run(table, key, func(addr uint64, buf []byte) {
				cut := rng.IntN(len(buf)/8+1) * 8
				halves := [][2]int{{0, cut}, {cut, len(buf)}}
				for _, i := range rng.Perm(2) {
					for rng.IntN(5) == 0 {
						disturb()
					}
					copy(buf[halves[i][0]:halves[i][1]], n.space[addr+uint64(halves[i][0]):])
				}
			})
			if end != Ask && !slices.ContainsFunc(states, func(s []byte) bool { return bytes.Equal(s, value) }) {
				t.Fatalf("step %d with %d bytes %.16q, which the key never held", end, len(value), value)
			}
		}
	})
}
