package replication

import (
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// List lists keys as [Store.List] does, but only of the partitions that the node serves, and says which those are. It calls
// step for each key that it looks at, listed or not.
func (p *Primary) List(w store.Wait, r request.List, step func(), take func(kvstore.Entry) bool,
) (next string, served clustermap.Set, err error) {
	m, q := p.Map(), r.Query
	if m == nil {
		return "", nil, request.ErrMoved
	}
	served = clustermap.NewSet(len(m.Partitions))
	for number := range m.Partitions {
		if p.servedEpoch(m, number) != 0 {
			served.Add(number)
		}
	}
	// A lost key would be missing from the listing, or be listed with an older value. This check comes first, since a
	// key that is recovered during the listing may still be missing from it.
	var lost []string
	for key, mark := range p.lostKeysIn(func(s *partitionState) bool { return served.Has(s.number) }) {
		selected := r.Scope.Has(key) && strings.HasPrefix(key, q.Prefix) && key >= q.Start && (q.End == "" || key < q.End)
		switch {
		case mark.damaged || !selected:
		case r.Scope == request.VisibleKeys:
			return "", nil, p.lostError(key, mark)
		default:
			lost = append(lost, key)
		}
	}
	keep := func(e kvstore.Entry) bool {
		step()
		// A lease counts until it is deleted. Before that, a replica with a slower clock could bring it back.
		return r.Scope.Has(e.Key) && served.Has(m.PartitionOf(e.Key)) && (r.Scope != request.VisibleKeys || !p.hasExpired(e.Key, &e.Info))
	}
	next, err = p.listWithLost(w, q, lost, keep, take)
	if err == nil && r.Scope == request.Leases {
		err = p.awaitOwnersRound(w, m, q.Prefix)
	}
	if err != nil {
		return "", nil, err
	}
	// This is checkServing for all the partitions at once.
	leased, latest := p.LeaseLeft() > 0, p.Map()
	for number := range m.Partitions {
		if served.Has(number) && (!leased || p.servedEpoch(latest, number) != m.Partitions[number].Epoch) {
			return "", nil, request.ErrMoved
		}
	}
	return next, served, nil
}

// listWithLost lists keys as [Store.List] does, with an entry that has no generation for each of the lost keys.
func (p *Primary) listWithLost(w store.Wait, q kvstore.Query, lost []string, keep, take func(kvstore.Entry) bool) (next string, err error) {
	if len(lost) == 0 {
		return p.store.List(w, q, keep, take)
	}
	pages := make([]kvstore.Page, 2)
	for _, key := range lost {
		pages[0].Entries = append(pages[0].Entries, kvstore.Entry{Key: key})
	}
	pages[1].Next, err = p.store.List(w, q, keep, func(e kvstore.Entry) bool {
		e.Info.Meta = slices.Clone(e.Info.Meta)
		pages[1].Entries = append(pages[1].Entries, e)
		return true
	})
	if err != nil {
		return "", err
	}
	page := request.MergePages(pages, request.PageSize(q))
	for _, e := range page.Entries {
		if !take(e) {
			return e.Key, nil
		}
	}
	return page.Next, nil
}
