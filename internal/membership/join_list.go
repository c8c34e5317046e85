package membership

import (
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// maxGreeted is how many addresses of one kind a node greets at a time. If each node greeted all, a large cluster would
	// have a connection between every two nodes. Gossip spreads what a few hellos find.
	maxGreeted = 8
	// recheckPause is the pause between two hellos to addresses that have answered before.
	recheckPause = time.Minute
)

// joinList chooses which of the addresses in [Config.Join] to greet. It is for one goroutine at a time.
type joinList struct {
	self *localNode
	// found has the incarnation that last answered at each address. The address may be any name of that node.
	found map[string]uint64
	// recheckedAt is when due last returned an address at which a known node is.
	recheckedAt time.Time
}

// due returns some of the addresses that have no node that gossip knows. Now and then it adds one of the others, since a name
// may stand for several nodes.
func (j *joinList) due() []string {
	unknown := slices.DeleteFunc(slices.Clone(j.self.Join), func(address string) bool {
		id := j.found[address]
		return id == uint64(j.self.ID) || j.self.gossip.Knows(id)
	})
	chosen := someOf(unknown)
	pause := recheckPause
	if !j.self.hasLease() {
		pause = 0
	}
	if len(j.self.Join) > 0 && time.Since(j.recheckedAt) >= pause {
		j.recheckedAt = time.Now()
		chosen = append(chosen, j.self.Join[rand.IntN(len(j.self.Join))])
	}
	return chosen
}

// record notes who has answered at which address.
func (j *joinList) record(addresses []string, replies []helloReply) {
	for i, reply := range replies {
		if slices.Contains(j.self.Join, addresses[i]) {
			j.found[addresses[i]] = reply.GetFrom().GetIncarnation()
		}
	}
}

// someOf returns up to maxGreeted of the addresses, chosen at random.
func someOf(addresses []string) (chosen []string) {
	for _, i := range rand.Perm(len(addresses))[:min(len(addresses), maxGreeted)] {
		chosen = append(chosen, addresses[i])
	}
	return chosen
}
