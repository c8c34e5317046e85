// Package access has what the gRPC services of a gateway share: it checks a caller's rights before it hands out the client
// of the cluster, and it reads values in parts, so that no call has a whole large value on the heap.
//
// The package has no locks.
package access

import (
	"context"
	"fmt"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/kvstore"
)

// Callers is what a service needs from the server that it runs in. Its methods take the context of a call.
type Callers interface {
	// Grant returns what the caller may do.
	Grant(context.Context) *auth.Grant
	// ReportUsage reports how many bytes the call now has pinned or reserved in a node's memory, for the node's status.
	ReportUsage(ctx context.Context, bytes int64)
}

// Cluster is a service's way to the keys.
type Cluster struct {
	// Connect returns the client to use, which may have more rights than the caller. It is called for each request, and a
	// service never closes the client.
	Connect func(context.Context) (*client.Client, error)
	Callers Callers
}

var errHidden = fmt.Errorf("%w: the key ends in bytes that mark the parts of striped values and versions", kvstore.ErrDenied)

// ClientForKey returns the client if the caller has a role for a key. No caller has one for a hidden key.
func (a Cluster) ClientForKey(ctx context.Context, role auth.Role, key string) (*client.Client, error) {
	if err := a.Callers.Grant(ctx).May(role, key); err != nil {
		return nil, err
	}
	if hidden.Is(key) {
		return nil, errHidden
	}
	return a.Connect(ctx)
}

// ClientForQuery returns the client if the caller has a role for every key that a query could select.
func (a Cluster) ClientForQuery(ctx context.Context, role auth.Role, q kvstore.Query) (*client.Client, error) {
	if err := a.Callers.Grant(ctx).MayAll(role, q); err != nil {
		return nil, err
	}
	return a.Connect(ctx)
}
