package membership

import (
	"context"
	"fmt"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
)

// maxBatch bounds the lease requests, and the proposals, that share one step of the leader.
const maxBatch = 1024

// leaseRequest is a node's report on its way to the leader's goroutine, and the answer on its way back.
type leaseRequest struct {
	report *peer.Report
	// node is the sender of the report.
	node clustermap.NodeID

	// The leader sets the remaining fields, and then closes done. If it has no answer, they stay nil.
	done    chan struct{}
	refusal error
	// grant is the answer under the map committed. The requester adds the encoded map, to spare the leader that work.
	grant     *peer.Grant
	committed *clustermap.Map
}

// proposal is an admin command on its way to the leader's goroutine, and the result on its way back.
type proposal struct {
	command *proto.AdminCommand
	// node is the member that the command names, if it names one.
	node clustermap.NodeID

	// The leader sets the remaining fields, and then closes done.
	done chan struct{}
	// committed is the map with the command applied. It is nil if the term ended first.
	committed *clustermap.Map
	loss      coordinator.AcceptedLoss
	err       error
}

// apply makes the command's change in the draft. It runs in the leader's goroutine.
func (p *proposal) apply(c *coordinator.Coordinator, d *clustermap.Draft) (err error) {
	switch action := p.command.GetAction(); action {
	case proto.AdminCommand_ACTION_DRAIN, proto.AdminCommand_ACTION_CANCEL_DRAIN:
		return c.Drain(d, p.node, action == proto.AdminCommand_ACTION_DRAIN)
	case proto.AdminCommand_ACTION_REMOVE:
		return c.Remove(d, p.node)
	case proto.AdminCommand_ACTION_ACCEPT_LOSS:
		p.loss, err = c.AcceptLoss(d)
		return err
	case proto.AdminCommand_ACTION_GIVE_UP_KEYS:
		return c.GiveUpKeys(d)
	case proto.AdminCommand_ACTION_SET_POLICY:
		return coordinator.SetPolicy(d, p.command.GetPolicy())
	case proto.AdminCommand_ACTION_REMOVE_POLICY:
		return coordinator.RemovePolicy(d, string(p.command.GetPolicy().GetPrefix()))
	case proto.AdminCommand_ACTION_SET_REPLICAS:
		return c.SetReplicas(d, int(p.command.GetReplicas()))
	case proto.AdminCommand_ACTION_SET_PROTOCOL:
		return coordinator.SetProtocol(d, compat.Version(p.command.GetProtocol()))
	default:
		return fmt.Errorf("action %v is unknown", action)
	}
}

// submit hands a request to the leader through one of its queues, and waits until it is done. If the term ends before
// the leader has taken the request, submit returns nil and the request has no answer. After an error the leader may
// still be writing to the request, so the caller must not read it.
func submit[Request any](ctx context.Context, l *leaderState, queue chan<- Request, request Request, done <-chan struct{}) error {
	select {
	case queue <- request:
	case <-l.ended:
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

// takeWaiting appends the requests that are waiting in the queue to taken. It never blocks.
func takeWaiting[Request any](queue <-chan Request, taken []Request) []Request {
	for len(taken) < maxBatch {
		select {
		case request := <-queue:
			taken = append(taken, request)
		default:
			return taken
		}
	}
	return taken
}
