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
		o, ranks, isCold, now := NewOrder(0), map[string]block.Rank{}, map[string]bool{}, time.Unix(0, 50)
		drawKey := func() string { return fmt.Sprint("kv/", rapid.IntRange(0, 9).Draw(t, "key")) }
		drawRank := func() block.Rank {
			class := block.Class(rapid.IntRange(0, int(block.Reused)).Draw(t, "class"))
			return block.Rank{UsedAt: rapid.Int64Range(0, 40).Draw(t, "used at"), Depth: rapid.Uint32Range(0, 3).Draw(t, "depth"), Class: class}
		}
		checkLowest := func(lowest Block, found bool, among func(key string) bool) {
			for key, rank := range ranks {
				if among(key) && (!found || rank.GoesBefore(lowest.Rank, now)) {
					t.Fatalf("%s has %+v, and the lowest is %+v", key, rank, lowest)
				}
			}
			if rank, known := ranks[lowest.Key]; found && (!known || rank != lowest.Rank || !among(lowest.Key)) {
				t.Fatalf("the lowest is %+v", lowest)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"put": func(*rapid.T) {
				key := drawKey()
				ranks[key], isCold[key] = drawRank(), false
				o.Remove(key)
				o.Add(Block{Key: key, Payload: 10, Rank: ranks[key]})
			},
			"remove": func(*rapid.T) {
				key := drawKey()
				delete(ranks, key)
				o.Remove(key)
			},
			"use": func(*rapid.T) {
				key, use := drawKey(), drawRank()
				if rank, known := ranks[key]; known {
					ranks[key] = rank.Raised(use)
				}
				o.Use("kv/", []request.BlockUse{{ID: block.IDOf(key), Rank: use}})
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
				horizon.Add(drawRank())
				var want int
				for _, rank := range ranks {
					if horizon.Covers(rank) {
						want++
					}
				}
				if got := o.Covered("kv/", horizon, 100, anyBlock); len(got) != want || o.Bytes() != int64(10*len(ranks)) {
					t.Fatalf("%d blocks are covered, want %d, and all have %d bytes", len(got), want, o.Bytes())
				}
			},
		})
	})
}

func TestTheOrderHasALimit(t *testing.T) {
	o := NewOrder(0)
	for i := range minRanks + 1 {
		o.Add(Block{Key: fmt.Sprint(i), Payload: 1})
	}
	if _, ranked := o.RankOf(fmt.Sprint(minRanks)); ranked || o.Bytes() != minRanks {
		t.Errorf("%d blocks are ranked", o.Bytes())
	}
}

func TestAUseInTheFarFutureKeepsNoBlock(t *testing.T) {
	o, forever := NewOrder(0), block.Rank{UsedAt: math.MaxInt64}
	o.Add(Block{Key: "k", Rank: forever})
	o.Use("", []request.BlockUse{{ID: block.IDOf("k"), Rank: forever}})
	if rank, _ := o.RankOf("k"); rank.UsedAt != 0 {
		t.Errorf("the rank is %+v", rank)
	}
}
