package replica

import (
	"encoding/binary"
	"slices"
	"strconv"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/proto/peer"
)

// The map may put a restarted node in the place of an earlier run on its data folder. So each
// share is noted there, in order with the keys: whether they are wanted, and which are unsettled.

// Past returns the earlier runs.
func (n *Node) Past() (runs []*peer.Run) {
	kept := map[tier.Kept]peer.Run_Kept{tier.KeptPrefix: peer.Run_KEPT_PREFIX, tier.KeptAll: peer.Run_KEPT_ALL}
	for _, run := range n.past.Runs {
		runs = append(runs, &peer.Run{Incarnation: uint64(run.ID), Kept: kept[run.Kept]})
	}
	return runs
}

// mayInherit reports whether the node's keys of a partition may yet become a replica. Those of a
// learner may too, since word that it was taught can come late.
func (n *Node) mayInherit(p *partition.Partition) bool {
	return slices.ContainsFunc(n.past.Runs, func(run tier.Run) bool { return run.Kept != tier.KeptNone && p.Involves(run.ID) })
}

type standing struct {
	Born             uint64
	Holding, Newborn bool
}

func (s *share) standing() standing { return standing{s.born.Load(), s.holding.Load(), s.newborn} }

func noteName(number int) string { return "partition/" + strconv.Itoa(number) }

// note needs the share's lock.
func (n *Node) note(number int) {
	if n.past.Notes == nil {
		return
	}
	s := &n.shares[number]
	note, _ := binary.Append(nil, binary.LittleEndian, s.standing()) // it has a fixed size
	for _, key := range s.unsettled {
		note = append(binary.LittleEndian.AppendUint16(note, uint16(len(key))), key...)
	}
	n.world.Note(noteName(number), note)
}

func (n *Node) recall(number int) {
	var was standing
	note, s := n.past.Notes[noteName(number)], &n.shares[number]
	length, err := binary.Decode(note, binary.LittleEndian, &was)
	if err != nil {
		return
	}
	s.born.Store(was.Born)
	s.holding.Store(was.Holding)
	s.newborn = was.Newborn
	for rest := note[length:]; len(rest) >= 2; {
		end := min(2+int(binary.LittleEndian.Uint16(rest)), len(rest))
		s.unsettled, rest = append(s.unsettled, string(rest[2:end])), rest[end:]
	}
}
