package server

import (
	"slices"

	"github.com/remotedram/remotedram/internal/access"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/proto"
)

// permit checks a session's request. An op that it does not name is for nodes alone.
func permit(g *access.Grant, r *wire.Request) error {
	switch r.Op {
	case wire.OpGet:
		return g.May(access.ReadOnly, r.Key)
	case wire.OpList:
		return g.MayAll(access.ReadOnly, r.Query)
	case wire.OpPut, wire.OpDelete, wire.OpReserve, wire.OpAttach, wire.OpResolve:
		if !r.Anyway {
			return g.May(access.ReadWrite, r.Key)
		}
	case wire.OpGrow, wire.OpCommit, wire.OpRelease, wire.OpRead, wire.OpWrite, wire.OpCollect:
		return nil // they name what a permitted request has got
	case wire.OpFlush:
		return g.Has(access.ReadWrite)
	case wire.OpTouch:
		return g.HasEverywhere(access.ReadWrite)
	}
	return g.Has(access.Node)
}

// permitOrder leaves the admin of a prefix the policies within it, but not the quota of the whole.
func permitOrder(g *access.Grant, order *proto.OrderRequest) error {
	change := order.GetPolicy()
	prefix := string(change.GetPrefix())
	switch whole := slices.Contains(g.Prefixes, prefix); order.GetAction() {
	case proto.OrderRequest_ACTION_SET_POLICY:
		if change != nil && (!whole || change.QuotaBytes == nil) {
			return g.May(access.Admin, prefix)
		}
	case proto.OrderRequest_ACTION_REMOVE_POLICY:
		if !whole {
			return g.May(access.Admin, prefix)
		}
	}
	return g.HasEverywhere(access.Admin)
}
