package membership

import (
	"cmp"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// addressBook has the addresses that the cluster map cannot give: where the voters are now, and where the members of
// earlier eras were. A voter may restart with its data folder at another address. Raft must reach it there before
// there is a leader that could put the new address in the map.
type addressBook struct {
	self *localNode

	// mu guards voters and former.
	mu sync.Mutex
	// voters has the address at which each data folder was last heard from.
	voters map[clustermap.NodeID]string
	// former has the addresses of members of earlier eras that are not known to have been fenced, oldest first.
	former []string
}

// voterIDOf is [clustermap.Member.VoterID] for a node that may not be in the map.
func voterIDOf(node *peer.Identity) clustermap.NodeID {
	return clustermap.NodeID(cmp.Or(node.GetFolder(), node.GetIncarnation()))
}

// record notes the address of a node that has just spoken for itself.
func (b *addressBook) record(node *peer.Identity) {
	// Without a data folder the voter ID is the incarnation, whose address never changes.
	if node.GetFolder() == 0 {
		return
	}
	address := node.GetAddress()
	if current := b.self.Replicator.Map(); current != nil && b.self.hasLease() {
		address = folderAddress(current, node)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.voters) == 2*clustermap.MaxMembers {
		clear(b.voters) // the nodes that matter speak again within a lease
	}
	b.voters[voterIDOf(node)] = address
}

// folderAddress returns where a node's data folder is, according to an up-to-date map. While a member with that folder
// is up, a node at another address may have only a copy of it. So a move is believed only once that member is down.
func folderAddress(current *clustermap.Map, node *peer.Identity) string {
	address := node.GetAddress()
	for _, member := range current.Members {
		if member.Down || member.VoterID() != voterIDOf(node) {
			continue
		}
		if member.Address == node.GetAddress() {
			return member.Address
		}
		address = member.Address
	}
	return address
}

// locate returns where a voter is, or "" if nothing has been heard of it.
func (b *addressBook) locate(voter clustermap.NodeID) string {
	b.mu.Lock()
	address := b.voters[voter]
	b.mu.Unlock()
	if address != "" {
		return address
	}
	for _, other := range b.self.gossip.Peers() {
		if voterIDOf(other) == voter {
			return other.GetAddress()
		}
	}
	return ""
}

// addFormer records members of an earlier era, and returns all former addresses.
func (b *addressBook) addFormer(members []clustermap.Member) []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, member := range members {
		if member.Address != b.self.Address && !slices.Contains(b.former, member.Address) {
			b.former = append(b.former, member.Address)
		}
	}
	b.former = b.former[max(len(b.former)-clustermap.MaxMembers, 0):]
	return slices.Clone(b.former)
}

func (b *addressBook) formerAddresses() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.former)
}

func (b *addressBook) forgetFormer(address string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.former = slices.DeleteFunc(b.former, func(former string) bool { return former == address })
}

func addressesOf(members []clustermap.Member) (addresses []string) {
	for _, member := range members {
		addresses = append(addresses, member.Address)
	}
	return addresses
}

// sortedSet returns the addresses of all the lists, in order and without repeats.
func sortedSet(lists ...[]string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...))))
}
