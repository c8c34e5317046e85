package coordinator

import (
	"fmt"
	"math"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto/peer"
)

// The active version of the protocol rises only when every member speaks the next one. That includes the members that are
// down, since they may only be frozen.
//
// That alone is not enough. In a rolling upgrade the last older node leaves the map before its replacement starts, and the
// operator may yet have to start the older release there again. So the version waits until a newer node has joined in its
// place, or until the older one has been gone for so long that it was evidently retired.

// retiredAfter is how long the version waits for the replacement of the last older node.
const retiredAfter = 10 * time.Minute

// upgrade is what a leader has seen of older nodes, which are those that speak no version after the active one.
type upgrade struct {
	// olderSeenAt is when an older node last reported, or else when this leader was elected.
	olderSeenAt time.Duration
	// replaced is whether a newer node has joined since then.
	replaced bool
}

// noteReport is given each report that is accepted. joins is whether it makes its sender a member.
func (u *upgrade) noteReport(m *clustermap.Map, report *peer.Report, joins bool, now time.Duration) {
	if compat.RangeOf(report.GetFrom()).Max <= m.Protocol {
		u.olderSeenAt, u.replaced = now, false
	} else if joins {
		u.replaced = true
	}
}

// raiseProtocol makes the newest version that all members speak active, once the upgrade is over.
func (u *upgrade) raiseProtocol(d *clustermap.Draft, now time.Duration) {
	isOver := u.replaced || now-u.olderSeenAt > retiredAfter
	if isOver && !d.FixedProtocol {
		followMembers(d)
	}
}

// followMembers raises the active version to the newest that all members speak, and lets it rise further later.
func followMembers(d *clustermap.Draft) {
	d.SetProtocol(max(d.Protocol, commonProtocol(d.Map)), false)
}

// skipRetiredProtocols raises a version that the leader itself no longer speaks. A running cluster refuses such a node, so
// this happens only when a whole cluster restarts from its data folders with a much later release.
func skipRetiredProtocols(d *clustermap.Draft) {
	if d.Protocol < compat.Min {
		d.SetProtocol(compat.Min, false)
	}
}

// commonProtocol returns the newest version that no member is too old for, or 0 if there is no member.
func commonProtocol(m *clustermap.Map) compat.Version {
	if len(m.Members) == 0 {
		return 0
	}
	common := compat.Version(math.MaxUint32)
	for _, member := range m.Members {
		common = min(common, member.Protocols.Max)
	}
	return common
}

// SetProtocol makes a version active and keeps it so, which lets an operator roll an upgrade back. It refuses a version that
// some member does not speak. With version 0 the active one follows the members again, and rises at once if it can.
func SetProtocol(d *clustermap.Draft, v compat.Version) error {
	if v == 0 {
		followMembers(d)
		return nil
	}
	for _, member := range d.Members {
		if v == d.Protocol || member.Protocols.Has(v) {
			continue
		}
		if member.Down {
			return fmt.Errorf("%s is down, and speaks %v; start it with another release, or run `rdram remove` on it", member.Address, member.Protocols)
		}
		return fmt.Errorf("%s speaks %v, not protocol %d", member.Address, member.Protocols, v)
	}
	d.SetProtocol(v, true)
	return nil
}
