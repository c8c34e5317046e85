package compound

import (
	"math"
	"sync"

	"github.com/remotedram/remotedram/internal/base/random"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
)

// placer chooses the numbers of one writer's pieces and pages.
//
// A key's hash decides its partition, and chance would give one of four nodes half of a value's sixteen pieces now and
// then. That node would bound the speed of every get, and fill up first. So the placer tries several numbers for each
// piece, and takes the one whose nodes have had least so far.
type placer struct {
	mu sync.Mutex // guards the rest
	// next is the next number to try. It starts at random, since the writers of one transaction share their ID.
	next uint64
	// given has the bytes that each node has been given, for each rank among a partition's replicas. So the pieces are
	// spread evenly for a reader of the primaries, and for one of the first backups too.
	given map[replicaRank]float64
	// refusals counts, for each node, the writes that have found no room on a partition that it is a replica of.
	refusals map[clustermap.NodeID]int
}

type replicaRank struct {
	node clustermap.NodeID
	rank int
}

func newPlacer() *placer {
	return &placer{next: random.ID(), given: map[replicaRank]float64{}, refusals: map[clustermap.NodeID]int{}}
}

const (
	// placementTries is how many numbers are compared for one piece.
	placementTries = 64
	// minPlaced is the length below which a key is not worth placing.
	minPlaced = 16 << 10
)

// place returns a name that has not been used, for a key of size bytes. The name's Number is ignored.
func (p *placer) place(m *clustermap.Map, owner string, name hidden.Name, size int64) hidden.Name {
	p.mu.Lock()
	defer p.mu.Unlock()
	tries := placementTries
	if len(m.Members) == 1 || size < minPlaced && len(p.refusals) == 0 {
		tries = 1
	}
	best, lowest := name, math.Inf(1)
	for range tries {
		name.Number = p.next
		p.next++
		if cost := p.cost(m, partitionOf(m, name.Key(owner)), size); cost <= lowest {
			best, lowest = name, cost
		}
	}
	for rank, node := range partitionOf(m, best.Key(owner)).Replicas {
		p.given[replicaRank{node, rank}] += float64(size)
	}
	return best
}

// cost says how bad a place a partition is. Each refusal outweighs any difference in load.
func (p *placer) cost(m *clustermap.Map, partition *clustermap.Partition, size int64) (cost float64) {
	if m.Live(partition) == 0 {
		return math.Inf(1)
	}
	for rank, node := range partition.Replicas {
		load := (p.given[replicaRank{node, rank}] + float64(size)) / float64(max(m.Member(node).Capacity, 1))
		cost += load + float64(p.refusals[node])*clustermap.MaxReplicas
	}
	// The mean does not favour a partition that lacks a replica.
	return cost / float64(len(partition.Replicas))
}

// refused notes that a key of size bytes has found no room, so that later ones go to other nodes.
func (p *placer) refused(m *clustermap.Map, key string, size int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for rank, node := range partitionOf(m, key).Replicas {
		p.refusals[node]++
		p.given[replicaRank{node, rank}] -= float64(size)
	}
}

func partitionOf(m *clustermap.Map, key string) *clustermap.Partition {
	return &m.Partitions[m.PartitionOf(key)]
}

// placeBeside returns a name whose key is in its owner's partition. It takes about as many tries as there are partitions.
func placeBeside(m *clustermap.Map, owner string, name hidden.Name) hidden.Name {
	wanted := m.PartitionOf(owner)
	key := name.AppendKey(nil, owner)
	for m.PartitionOfBytes(key) != wanted {
		name.Number++
		key = name.AppendKey(key[:0], owner)
	}
	return name
}
