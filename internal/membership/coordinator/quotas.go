package coordinator

import (
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// quotas adds up how much of each quota the cluster uses. A quota limits a prefix across all nodes, but a node knows
// only the bytes that it has as a primary. So it reports those, and learns the other nodes' sum with its lease.
//
// The totals are updated as each report arrives, so that answering a node needs no pass over all the others.
type quotas struct {
	// version is the version of the map that epoch and up were last computed from.
	version uint64
	// epoch is the highest epoch of any partition. A report from an older map is not counted, since it may include
	// a partition that the new primary now counts too.
	epoch uint64
	// up is the number of members that are up.
	up int
	// reports has the report of each member that is included in totals, which is by prefix.
	reports map[clustermap.NodeID]*peer.Report
	totals  map[string]quotaTotal
}

// quotaTotal is the reported use of one quota, and the number of nodes that have reported it.
type quotaTotal struct {
	bytes     int64
	reporters int
}

// add adds a report's usage to the totals if sign is 1, and subtracts it if sign is -1.
func (q *quotas) add(report *peer.Report, sign int) {
	for _, use := range report.GetQuotaUsage() {
		prefix := string(use.GetPrefix())
		total := q.totals[prefix]
		total.bytes += int64(sign) * use.GetBytes()
		total.reporters += sign
		q.totals[prefix] = total
		if total.reporters == 0 {
			delete(q.totals, prefix)
		}
	}
}

// set replaces a node's contribution to the totals. A report that is nil, oversized or outdated only removes it.
func (q *quotas) set(id clustermap.NodeID, report *peer.Report) {
	q.add(q.reports[id], -1)
	delete(q.reports, id)
	if count := len(report.GetQuotaUsage()); count > 0 && count <= clustermap.MaxPolicies && report.GetVersion() >= q.epoch {
		q.reports[id] = report
		q.add(report, 1)
	}
}

// applyMap removes the contributions that a new map makes invalid.
func (q *quotas) applyMap(m *clustermap.Map) {
	q.version = m.Version
	q.up = len(m.UpMembers())
	for number := range m.Partitions {
		q.epoch = max(q.epoch, m.Partitions[number].Epoch)
	}
	for id, report := range q.reports {
		if !m.Up(id) || report.GetVersion() < q.epoch {
			q.set(id, nil)
		}
	}
}

// RemoteQuotaUsage returns how much of each quota the members other than id use. It leaves out a quota until every member
// that is up has reported it, since a partial sum would be too low. m is the map that the last step led to.
func (c *Coordinator) RemoteQuotaUsage(m *clustermap.Map, id clustermap.NodeID) (uses []*peer.QuotaUsage) {
	q := &c.quotas
	if len(q.reports) > 0 && q.version != m.Version {
		q.applyMap(m)
	}
	for _, own := range q.reports[id].GetQuotaUsage() {
		if total := q.totals[string(own.GetPrefix())]; total.reporters == q.up {
			uses = append(uses, &peer.QuotaUsage{Prefix: own.GetPrefix(), Bytes: total.bytes - own.GetBytes()})
		}
	}
	return uses
}
