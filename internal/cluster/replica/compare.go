package replica

import (
	"context"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/internal/wire"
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

// Compare describes the node's keys to a primary: as digests of spans, or key by key within the spans that it names.
func (n *Node) Compare(ctx context.Context, request *peer.CompareRequest) (*peer.CompareResponse, error) {
	m := n.Map()
	if m == nil {
		return nil, wire.ErrMoved
	}
	spans, perDigest := request.GetSpans(), 1
	if len(spans) == 0 {
		spans, perDigest = []*peer.Span{{Start: request.GetStart()}}, spanKeys
	}
	response := new(peer.CompareResponse)
	var keys, bytes, extraPages int
	for _, span := range spans {
		q := kvstore.Query{Start: string(span.GetStart()), End: string(span.GetEnd())}
		for more := true; more; {
			entries, next, err := n.page(ctx, m, request.GetPartitions(), q)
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
				response.Digests[len(response.Digests)-1] += tier.Fingerprint(e.Info.Generation)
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
func (n *Node) page(ctx context.Context, m *partition.Map, partitions partition.Set, q kvstore.Query) (entries []kvstore.Entry, next string, err error) {
	keep := func(e kvstore.Entry) bool { return partitions.Has(m.Of(e.Key)) }
	next, err = n.store.List(tier.Wait{Context: ctx}, q, keep, func(e kvstore.Entry) bool {
		e.Info.Meta = nil
		entries = append(entries, e)
		return true
	})
	return entries, next, err
}
