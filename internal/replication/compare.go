package replication

import (
	"context"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

const (
	// spanKeys is how many of a learner's keys share one digest. More would take fewer digests,
	// but have more keys listed for each one that differs.
	spanKeys = 16
	// One response looks at so many pages of the store, and names so many bytes of keys.
	comparePages, compareBytes = 32, 256 << 10
)

// HandleCompare describes the node's keys to a primary: as digests of spans, or key by key within the spans that it names.
func (n *Replicator) HandleCompare(ctx context.Context, req *peer.CompareRequest) (*peer.CompareResponse, error) {
	m := n.Map()
	if m == nil {
		return nil, request.ErrMoved
	}
	spans, perDigest := req.GetSpans(), 1
	if len(spans) == 0 {
		spans, perDigest = []*peer.Span{{Start: req.GetStart()}}, spanKeys
	}
	response := new(peer.CompareResponse)
	var keys, bytes, extraPages int
	for _, span := range spans {
		q := kvstore.Query{Start: string(span.GetStart()), End: string(span.GetEnd())}
		for more := true; more; {
			entries, next, err := n.page(ctx, m, req.GetPartitions(), q)
			if err != nil {
				return nil, err
			}
			for _, e := range entries {
				if keys%perDigest == 0 {
					if bytes > compareBytes {
						response.Next = []byte(e.Key)
						return response, nil
					}
					response.Keys = append(response.Keys, []byte(e.Key))
					response.Digests = append(response.Digests, 0)
					bytes += len(e.Key)
				}
				response.Digests[len(response.Digests)-1] += store.Fingerprint(e.Info.Generation)
				keys++
			}
			q.Start, more = next, next != ""
			if more {
				extraPages++
			}
			if extraPages == comparePages {
				response.Next = []byte(next)
				return response, nil
			}
		}
	}
	return response, nil
}

// page lists some keys of a set of partitions, without their Meta.
func (n *Replicator) page(ctx context.Context, m *clustermap.Map, partitions clustermap.Set, q kvstore.Query) (entries []kvstore.Entry, next string, err error) {
	keep := func(e kvstore.Entry) bool { return partitions.Has(m.PartitionOf(e.Key)) }
	next, err = n.store.List(store.Wait{Context: ctx}, q, keep, func(e kvstore.Entry) bool {
		e.Info.Meta = nil
		entries = append(entries, e)
		return true
	})
	return entries, next, err
}
