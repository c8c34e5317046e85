package node

import (
	"context"
	"log/slog"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// HiddenKeys shows a node's own hidden keys to the collector in its [Gateway].
type HiddenKeys struct{ node *Node }

// Logger returns the node's log.
func (h HiddenKeys) Logger() *slog.Logger { return h.node.config.Logger }

// Shortages returns how many requests the node has refused, and how many values it has evicted, for lack of room.
func (h HiddenKeys) Shortages() uint64 {
	return h.node.counters.FullReplies.Load() + h.node.replicator.Evictor.Evicted()
}

// Owners returns the owners of the node's pieces and pages. The number of each changes whenever those do, and whenever
// the node may have become their primary.
func (h HiddenKeys) Owners() map[string]uint64 {
	m := h.node.replicator.Map()
	if m == nil {
		return nil
	}
	owners := h.node.store.Counts().TakeOwners()
	// A key that is lost may be in no count, and is garbage like any other once its owner has been written again.
	count, lost := h.node.replicator.LostKeys.List(maxLostKeyNames)
	for _, key := range lost {
		if hidden.Is(key) {
			owners[hidden.Owner(key)] += uint64(count) << 32
		}
	}
	for owner := range owners {
		owners[owner] += m.Version
	}
	return owners
}

// List returns a page of the hidden keys that the node is the primary of. It fails while the node has yet to take over
// one of its partitions, since the page could then lack keys.
func (h HiddenKeys) List(ctx context.Context, q kvstore.Query) (page kvstore.Page, _ error) {
	take := func(e kvstore.Entry) bool {
		e.Info.Meta = slices.Clone(e.Info.Meta)
		page.Entries = append(page.Entries, e)
		return true
	}
	m := h.node.replicator.Map()
	next, served, err := h.node.replicator.Primary.List(store.NewWait(ctx), request.List{Query: q, Scope: request.HiddenKeys}, func() {}, take)
	if err != nil {
		return page, err
	}
	for number := range m.Partitions {
		if m.Partitions[number].Primary() == h.node.id() && !served.Has(number) {
			return page, request.ErrMoved
		}
	}
	page.Next = next
	return page, nil
}
