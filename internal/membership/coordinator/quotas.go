package coordinator

import (
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// quotas sums up what the members that are up have reported of each.
type quotas struct {
	// up counts those members in the map of a version, and epoch is its latest. An older
	// report may count a partition that another node now counts too.
	version, epoch uint64
	up             int
	reports        map[clustermap.NodeID]*peer.Report
	totals         map[string]total
}

type total struct {
	bytes     int64
	reporters int
}

func (q *quotas) add(report *peer.Report, sign int) {
	for _, use := range report.GetQuotaUsage() {
		prefix := string(use.GetPrefix())
		t := q.totals[prefix]
		if q.totals[prefix] = (total{t.bytes + int64(sign)*use.GetBytes(), t.reporters + sign}); t.reporters+sign == 0 {
			delete(q.totals, prefix)
		}
	}
}

func (q *quotas) set(id clustermap.NodeID, report *peer.Report) {
	q.add(q.reports[id], -1)
	if delete(q.reports, id); len(report.GetQuotaUsage()) > 0 && len(report.GetQuotaUsage()) <= clustermap.MaxPolicies && report.GetVersion() >= q.epoch {
		q.reports[id] = report
		q.add(report, 1)
	}
}

func (q *quotas) follow(m *clustermap.Map) {
	q.version, q.up = m.Version, 0
	for number := range m.Partitions {
		q.epoch = max(q.epoch, m.Partitions[number].Epoch)
	}
	for _, member := range m.Members {
		if !member.Down {
			q.up++
		}
	}
	for id, report := range q.reports {
		if !m.Up(id) || report.GetVersion() < q.epoch {
			q.set(id, nil)
		}
	}
}

// Elsewhere returns what the other members have of each quota, if all have told. m is the map after the last step.
func (c *Coordinator) Elsewhere(m *clustermap.Map, id clustermap.NodeID) (uses []*peer.QuotaUsage) {
	q := &c.quotas
	if len(q.reports) > 0 && q.version != m.Version {
		q.follow(m)
	}
	for _, own := range q.reports[id].GetQuotaUsage() {
		if t := q.totals[string(own.GetPrefix())]; t.reporters == q.up {
			uses = append(uses, &peer.QuotaUsage{Prefix: own.GetPrefix(), Bytes: t.bytes - own.GetBytes()})
		}
	}
	return uses
}
