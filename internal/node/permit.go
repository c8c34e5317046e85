package node

import (
	"slices"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// authorize checks a session's request against its grant. A request that it does not name is for nodes alone.
func authorize(g *auth.Grant, r request.Request) error {
	switch r := r.(type) {
	case *request.Get:
		return g.May(auth.ReadOnly, r.Key)
	case *request.List:
		return g.MayAll(auth.ReadOnly, kvstore.Query(*r))
	case *request.Put:
		return g.May(auth.ReadWrite, r.Key)
	case *request.Delete:
		return g.May(auth.ReadWrite, r.Key)
	case *request.Resolve:
		return g.May(auth.ReadWrite, r.Key)
	case *request.Attach:
		return g.May(auth.ReadWrite, r.Name)
	case *request.Reserve:
		if !r.AllowNonPrimary {
			return g.May(auth.ReadWrite, r.Key)
		}
	case *request.Grow, *request.Commit, *request.Release, *request.ReadAt, *request.WriteAt, *request.Collect:
		return nil // they name what an authorized request has got
	case *request.Flush:
		return g.Has(auth.ReadWrite)
	case *request.Touch:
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
