package compound

import (
	"context"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// allNodes is a [Node] that has every hidden key.
type allNodes struct {
	Node
	store Store
}

func (n allNodes) List(ctx context.Context, q kvstore.Query) (kvstore.Page, error) {
	return n.store.List(ctx, request.List{Query: q, Scope: request.HiddenKeys})
}

// NewPass returns what runs the next pass of a collector, for an owner whose pieces and pages do not change.
func NewPass(s Store, owner string) func(context.Context) error {
	state := new(ownerState)
	return func(ctx context.Context) error {
		stat, _ := readOne(ctx, s, Read{Key: owner, InfoOnly: true})
		return state.examine(ctx, s, allNodes{store: s}, owner, stat.Info)
	}
}
