package server

import (
	"slices"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/proto"
)

// permit checks a session's request. An op that it does not name is for nodes alone.
func permit(g *auth.Grant, r *wire.Request) error {
	switch r.Op {
	case wire.OpGet:
		return g.May(auth.ReadOnly, r.Key)
	case wire.OpList:
		return g.MayAll(auth.ReadOnly, r.Query)
	case wire.OpPut, wire.OpDelete, wire.OpReserve, wire.OpAttach, wire.OpResolve:
		if !r.AllowNonPrimary {
			return g.May(auth.ReadWrite, r.Key)
		}
	case wire.OpGrow, wire.OpCommit, wire.OpRelease, wire.OpRead, wire.OpWrite, wire.OpCollect:
		return nil // they name what a permitted request has got
	case wire.OpFlush:
		return g.Has(auth.ReadWrite)
	case wire.OpTouch:
		return g.HasEverywhere(auth.ReadWrite)
	}
	return g.Has(auth.Node)
}

// permitAdmin leaves the admin of a prefix the policies within it, but not the quota of the whole.
func permitAdmin(g *auth.Grant, order *proto.AdminCommand) error {
	change := order.GetPolicy()
	prefix := string(change.GetPrefix())
	switch whole := slices.Contains(g.Prefixes, prefix); order.GetAction() {
	case proto.AdminCommand_ACTION_SET_POLICY:
		if change != nil && (!whole || change.QuotaBytes == nil) {
			return g.May(auth.Admin, prefix)
		}
	case proto.AdminCommand_ACTION_REMOVE_POLICY:
		if !whole {
			return g.May(auth.Admin, prefix)
		}
	}
	return g.HasEverywhere(auth.Admin)
}
