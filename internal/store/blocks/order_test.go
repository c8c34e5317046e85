package blocks

import (
	"fmt"
	"math"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

func anyBlock(*Block) bool { return true }

func TestTheOrderAgreesWithASearchOfAllBlocks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		o, priorities, isCold, now := NewOrder(0), map[string]block.Priority{}, map[string]bool{}, time.Unix(0, 50)
		drawKey := func() string { return fmt.Sprint("kv/", rapid.IntRange(0, 9).Draw(t, "key")) }
		drawPriority := func() block.Priority {
			class := block.Class(rapid.IntRange(0, int(block.Reused)).Draw(t, "class"))
			return block.Priority{UsedAt: rapid.Int64Range(0, 40).Draw(t, "used at"), Depth: rapid.Uint32Range(0, 3).Draw(t, "depth"), Class: class}
		}
		checkLowest := func(lowest Block, found bool, among func(key string) bool) {
			for key, priority := range priorities {
				if among(key) && (!found || priority.GoesBefore(lowest.Priority, now)) {
					t.Fatalf("%s has %+v, and the lowest is %+v", key, priority, lowest)
				}
			}
			if priority, known := priorities[lowest.Key]; found && (!known || priority != lowest.Priority || !among(lowest.Key)) {
				t.Fatalf("the lowest is %+v", lowest)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"put": func(*rapid.T) {
				key := drawKey()
				priorities[key], isCold[key] = drawPriority(), false
				o.Remove(key)
				o.Add(Block{Key: key, Payload: 10, Priority: priorities[key]})
			},
			"remove": func(*rapid.T) {
				key := drawKey()
				delete(priorities, key)
				o.Remove(key)
			},
			"use": func(*rapid.T) {
				key, use := drawKey(), drawPriority()
				if priority, known := priorities[key]; known {
					priorities[key] = priority.Raised(use)
				}
				o.Use("kv/", []request.BlockUse{{ID: block.IDOf(key), Priority: use}})
			},
			"spill or load": func(*rapid.T) {
				key := drawKey()
				isCold[key] = !isCold[key]
				o.SetCold(key, isCold[key])
			},
			"": func(*rapid.T) {
				skipped := drawKey()
				lowest, found := o.Lowest("kv/", now, func(b *Block) bool { return b.Key != skipped })
				checkLowest(lowest, found, func(key string) bool { return key != skipped })
				lowest, found = o.LowestResident("kv/", now, anyBlock)
				checkLowest(lowest, found, func(key string) bool { return !isCold[key] })

				var horizon block.Horizon
				horizon.Add(drawPriority())
				var want int
				for _, priority := range priorities {
					if horizon.Covers(priority) {
						want++
					}
				}
				if got := o.Covered("kv/", horizon, 100, anyBlock); len(got) != want || o.Bytes() != int64(10*len(priorities)) {
					t.Fatalf("%d blocks are covered, want %d, and all have %d bytes", len(got), want, o.Bytes())
				}
			},
		})
	})
}

func TestTheOrderHasALimit(t *testing.T) {
	o := NewOrder(0)
	for i := range minPriorities + 1 {
		o.Add(Block{Key: fmt.Sprint(i), Payload: 1})
	}
	if _, ordered := o.PriorityOf(fmt.Sprint(minPriorities)); ordered || o.Bytes() != minPriorities {
		t.Errorf("%d blocks are ordered", o.Bytes())
	}
}

func TestAUseInTheFarFutureKeepsNoBlock(t *testing.T) {
	o, forever := NewOrder(0), block.Priority{UsedAt: math.MaxInt64}
	o.Add(Block{Key: "k", Priority: forever})
	o.Use("", []request.BlockUse{{ID: block.IDOf("k"), Priority: forever}})
	if priority, _ := o.PriorityOf("k"); priority.UsedAt != 0 {
		t.Errorf("the priority is %+v", priority)
	}
}
