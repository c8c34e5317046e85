package membership

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// office is the way to this node's leader, for one term. The leader answers all that it takes from the channels.
type office struct {
	renewals chan *renewal
	orders   chan *order
	over     <-chan struct{}
}

// renewal is a report, and the leader's answer.
type renewal struct {
	report *peer.Report

	// done is closed once the rest is set. committed is nil if the leader has no answer, or a refusal.
	done        chan struct{}
	refusal     error
	committed   *clustermap.Map
	granted     bool
	replicasFit bool
	elsewhere   []*peer.QuotaUsage
}

func (r *renewal) node() clustermap.NodeID {
	return clustermap.NodeID(r.report.GetFrom().GetIncarnation())
}

// order is an operator's change of the map, and its result.
type order struct {
	change func(*coordinator.Coordinator, *clustermap.Draft) error

	// done is closed once the rest is set. committed is nil if the term ended first.
	done      chan struct{}
	committed *clustermap.Map
	err       error
}

// askForLease returns nil if this node does not lead. Its errors have gRPC codes.
func (m *Member) askForLease(ctx context.Context, report *peer.Report) (*peer.Grant, error) {
	o := m.office.Load()
	if o == nil {
		return nil, nil
	}
	r := &renewal{report: report, done: make(chan struct{})}
	err := submit(ctx, o, o.renewals, r, r.done)
	if err != nil {
		return nil, status.FromContextError(err).Err()
	}
	if r.refusal != nil {
		return nil, status.Error(codes.FailedPrecondition, r.refusal.Error())
	}
	if r.committed == nil {
		return nil, nil
	}
	grant := &peer.Grant{Granted: r.granted, RemoteUsage: r.elsewhere, ReplicasFit: r.replicasFit}
	if report.GetVersion() < r.committed.Version {
		grant.Map = r.committed.Encode(report.GetVersion())
	}
	return grant, nil
}

// askForChange returns the map that was committed with the change, or nil if this node does not lead.
func (m *Member) askForChange(ctx context.Context, change func(*coordinator.Coordinator, *clustermap.Draft) error) (*clustermap.Map, error) {
	o := m.office.Load()
	if o == nil {
		return nil, nil
	}
	asked := &order{change: change, done: make(chan struct{})}
	if err := submit(ctx, o, o.orders, asked, asked.done); err != nil {
		return nil, err
	}
	return asked.committed, asked.err
}

// submit returns nil once the request is done, or if the term ends before the leader has taken it.
func submit[Request any](ctx context.Context, o *office, queue chan<- Request, request Request, done <-chan struct{}) error {
	select {
	case queue <- request:
	case <-o.over:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// maxRound bounds the renewals, and the orders, that share one round.
const maxRound = 1024

// takeWaiting adds the requests that are there to those taken, without waiting for more.
func takeWaiting[Request any](queue <-chan Request, taken []Request) []Request {
	for len(taken) < maxRound {
		select {
		case request := <-queue:
			taken = append(taken, request)
		default:
			return taken
		}
	}
	return taken
}
