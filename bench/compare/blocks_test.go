package compare

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/cli/replay"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// traceBlock is a little under one of the size classes of Valkey's allocator, which therefore wastes almost nothing on it.
const traceBlock = 64<<10 - 256

// Every cache gets the same requests from the trace that RDRAM_BENCH_TRACE names, and has the same memory.
func BenchmarkTraces(b *testing.B) {
	path := os.Getenv("RDRAM_BENCH_TRACE")
	if path == "" {
		b.Skip("the trace is not part of the project; see docs/performance.md")
	}
	file, err := os.Open(path)
	must(b, err)
	defer file.Close()
	trace, err := replay.Read(file)
	must(b, err)
	trace = trace[:scaled(len(trace))]
	for _, mebibytes := range []int{192, 768, 2304} {
		b.Run(fmt.Sprint(mebibytes, "MiB"), func(b *testing.B) {
			memory, values := mebibytes<<20, map[string]float64{"usable": 1}
			// Each contestant has a benchmark of its own, so that its servers have ended before the next start.
			for name, nodes := range map[string]int{"one node": 1, "three nodes": 3} {
				b.Run(name, func(b *testing.B) {
					r := replayOnNodes(b, trace, nodes, memory)
					values[name], values["LRU"], values["usable"] = r.HitRate, r.LRUHitRate, min(values["usable"], r.Usable)
				})
			}
			b.Run("Valkey", func(b *testing.B) { replayOnValkey(b, trace, memory, values) })
			save(b, row{Values: values})
		})
	}
}

func replayOnNodes(b *testing.B, trace replay.Trace, nodes, memory int) replay.Result {
	address := testutil.Shm.ServeCluster(b, nodes, fmt.Sprint("--memory=", memory/nodes)).Nodes[0].Addr
	testutil.SetPolicy(b, address, &proto.PolicyChange{Prefix: []byte(replay.Prefix), Mode: new("cache"), Replicas: new(uint32(1))})
	r, err := replay.Run(b.Context(), testutil.Shm.Dial(b, address), trace, traceBlock)
	must(b, err)
	return r
}

// valkeyReplay is how long Valkey's replay lasts. Its LRU clock ticks once a second, so at full speed all its keys would be of one age.
const valkeyReplay = 3 * time.Minute

// replayOnValkey sets the hit rate of each of Valkey's policies, which get the requests side by side.
func replayOnValkey(b *testing.B, trace replay.Trace, memory int, hitRates map[string]float64) {
	servers := map[string]replay.Server{}
	for _, policy := range []string{"allkeys-lru", "allkeys-lfu"} {
		servers[policy] = throughValkey(b, boundedValkey(b, policy, memory))
	}
	blocks, _ := trace.Blocks()
	began, pause := time.Now(), time.Duration(scaled(int(valkeyReplay))/len(trace))
	for i, prompt := range trace {
		time.Sleep(time.Until(began.Add(time.Duration(i) * pause)))
		for policy, serve := range servers {
			hits, err := serve(prompt)
			must(b, err)
			hitRates[policy] += float64(hits) / float64(blocks)
		}
	}
}

// throughValkey touches all of a prompt's blocks, and sets those that are missing. It writes from the last to the first, which is
// the order that helps Valkey most. A touch counts for eviction as a get does.
func throughValkey(b *testing.B, c valkey.Client) replay.Server {
	value := valkey.BinaryString(make([]byte, traceBlock))
	return func(prompt []int64) (int, error) {
		var touches, sets valkey.Commands
		for _, id := range prompt {
			touches = append(touches, c.B().Touch().Key(strconv.FormatInt(id, 10)).Build())
		}
		hits := len(prompt)
		for i, result := range slices.Backward(c.DoMulti(b.Context(), touches...)) {
			found, err := result.AsBool()
			must(b, err)
			if !found {
				hits, sets = i, append(sets, c.B().Set().Key(strconv.FormatInt(prompt[i], 10)).Value(value).Build())
			}
		}
		// Valkey counts the commands that it has read toward its memory, so a long pipeline would evict more than it stores.
		for some := range slices.Chunk(sets, 8) {
			for _, result := range c.DoMulti(b.Context(), some...) {
				must(b, result.Error())
			}
		}
		return hits, nil
	}
}

func BenchmarkBlocks(b *testing.B) {
	contestantsOf := func(b *testing.B, node server, op string, size, count int) (all []contestant) {
		peer := startValkey(b, site{})
		add := func(name string, s server, address, client string) {
			all = append(all, python(b, name, s.pids, "blocks", address, size, count, op, client)(load.Get))
		}
		add("shm", node, node.address, "shm")
		add("tcp", node, node.address, "tcp")
		add("Valkey", peer, "redis://"+peer.address, "valkey")
		add("Valkey, Unix socket", peer, "unix://"+peer.socket, "valkey")
		if op == "load" {
			add("Valkey, MGET", peer, "redis://"+peer.address, "valkey-pipeline")
			add("Valkey, MGET, Unix socket", peer, "unix://"+peer.socket, "valkey-pipeline")
		}
		return all
	}
	b.Run("load", func(b *testing.B) {
		r := row{Op: "load", Size: 1 << 20, Clients: 1, Batch: 256}
		race(b, r, 2*roundTime, contestantsOf(b, serve(b), r.Op, r.Size, r.Batch)...)
	})
	b.Run("match", func(b *testing.B) {
		r, node := row{Op: "match", Size: 64 << 10, Clients: 1, Batch: 1000}, serve(b)
		race(b, r, roundTime, append(contestantsOf(b, node, r.Op, r.Size, r.Batch), statsInGo(b, node, r.Batch))...)
	})
}

// statsInGo stats the very keys that rounds.py matches, in one batch that it has built beforehand.
func statsInGo(b *testing.B, node server, count int) contestant {
	c := testutil.Shm.Dial(b, node.address)
	cache, err := kvcache.New(c, "kv/", kvcache.Options{})
	must(b, err)
	defer cache.Close()
	batch := make([]kvstore.Read, count)
	for i := range batch {
		batch[i].Key = fmt.Sprintf("%s%x", cache.Prefix(), sha256.Sum256(binary.LittleEndian.AppendUint64(nil, uint64(i))))
	}
	return contestant{name: "Go StatBatch", servers: node.pids, round: func(d time.Duration) load.Result {
		var latencies []time.Duration
		var total time.Duration
		for total < d {
			began := time.Now()
			must(b, c.StatBatch(b.Context(), batch))
			latencies = append(latencies, time.Since(began))
			total += latencies[len(latencies)-1]
		}
		slices.Sort(latencies)
		keys := int64(len(latencies) * count)
		return load.Result{Operations: keys, Rate: float64(keys) / total.Seconds(), P50: latencies[len(latencies)/2], P99: latencies[len(latencies)*99/100]}
	}}
}
