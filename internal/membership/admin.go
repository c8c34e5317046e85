package membership

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	protobuf "google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

var errNoQuorum = errors.New("no leader answered, so the command may or may not have taken effect; see `rdram status`. " +
	"If most voters are gone for good, use `rdram accept-loss --without-quorum`")

// Admin has the leader carry out an operator's command. Any member takes one, and forwards it if it does not lead. A
// command to accept a loss without a quorum first forces one, and also works on a restarted node that has no map yet.
func (m *Member) Admin(ctx context.Context, command *proto.AdminCommand) (_ *proto.AdminResponse, err error) {
	forcesQuorum := command.GetAction() == proto.AdminCommand_ACTION_ACCEPT_LOSS && command.GetWithoutQuorum()
	if m.self.Replicator.Map() == nil {
		if !forcesQuorum || m.self.newestMap() == nil {
			return nil, errors.New("this node has not joined a cluster; see `rdram status`")
		}
		if err := m.forcer.forceAfterRestart(ctx); err != nil {
			return nil, err
		}
	}
	if forcesQuorum {
		redirect, err := m.forcer.forceAsMember(ctx)
		if err != nil {
			return nil, err
		}
		if redirect != "" {
			return control.Call(ctx, redirect, proto.NodeClient.Admin, command)
		}
	}
	var node clustermap.NodeID
	switch command.GetAction() {
	case proto.AdminCommand_ACTION_DRAIN, proto.AdminCommand_ACTION_CANCEL_DRAIN, proto.AdminCommand_ACTION_REMOVE:
		node, err = findMember(ctx, m.self.Replicator.Map(), command.GetNode())
		if err != nil {
			return nil, err
		}
	}
	return m.sendToLeader(ctx, command, node)
}

// sendToLeader proposes a command here or forwards it, and tries again while an election may be under way. node is the
// member that the command names, or 0. A command is forwarded at most once, so that it cannot go round in a circle.
func (m *Member) sendToLeader(ctx context.Context, command *proto.AdminCommand, node clustermap.NodeID) (*proto.AdminResponse, error) {
	self := m.self
	// A clone also keeps the fields of a later release. A quorum has been forced already, if that was asked for.
	forwarded := protobuf.CloneOf(command)
	forwarded.Forwarded, forwarded.WithoutQuorum = true, false
	if node != 0 {
		forwarded.Node = node.String()
	}
	timeout := min(2*self.leaseLength(), 5*time.Second)
	for began := time.Now(); time.Since(began) < timeout && ctx.Err() == nil && !self.stopped(); self.sleep(self.retryWait(100)) {
		response, err := m.propose(ctx, command, node)
		if errors.Is(err, coordinator.ErrTooSoon) {
			// The leader waits for reports. Those come with the renewals, however long the lease is.
			timeout = 2 * self.leaseLength()
			continue
		}
		if response != nil || err != nil {
			return response, err
		}
		if leader := m.leader.known(m.eras.group.Load()); leader != "" && leader != self.Address && !command.GetForwarded() {
			bounded, cancel := context.WithTimeout(ctx, 3*self.leaseLength())
			response, err := control.Call(bounded, leader, proto.NodeClient.Admin, forwarded)
			cancel()
			if _, refused := errors.AsType[*control.Refusal](err); refused || err == nil {
				return response, err
			}
		}
	}
	return nil, errNoQuorum
}

// propose has this node's own leader apply a command. It returns neither a response nor an error if the node does not lead.
func (m *Member) propose(ctx context.Context, command *proto.AdminCommand, node clustermap.NodeID) (*proto.AdminResponse, error) {
	p := &proposal{command: command, node: node, done: make(chan struct{})}
	if l := m.voter.leading.Load(); l != nil {
		if err := submit(ctx, l, l.proposals, p, p.done); err != nil {
			return nil, err
		}
	}
	if p.err != nil || p.committed == nil {
		return nil, p.err
	}
	response := &proto.AdminResponse{Incarnation: node.String(), MapVersion: p.committed.Version, EmptiedPartitions: uint32(p.loss.Emptied)}
	for _, member := range p.committed.Members {
		if partitions := p.loss.Fallbacks[member.ID]; len(partitions) > 0 {
			response.Fallbacks = append(response.Fallbacks, &proto.Fallback{Address: member.Address, Partitions: partitions})
		}
	}
	return response, nil
}

// findMember returns the member that an operator has named, by its incarnation or its address. If no member has exactly
// that address, host names are resolved and the IP addresses compared.
func findMember(ctx context.Context, current *clustermap.Map, name string) (clustermap.NodeID, error) {
	if named := current.MembersWhere(func(member *clustermap.Member) bool { return member.ID.String() == name }); len(named) > 0 {
		return named[0].ID, nil
	}
	address, err := parse.Address(name)
	if err != nil {
		return 0, err
	}
	matches := current.MembersWhere(func(member *clustermap.Member) bool { return member.Address == address })
	if len(matches) == 0 {
		wanted := resolve(ctx, address)
		matches = current.MembersWhere(func(member *clustermap.Member) bool {
			return slices.ContainsFunc(resolve(ctx, member.Address), func(s string) bool { return slices.Contains(wanted, s) })
		})
	}
	switch len(matches) {
	case 0:
		return 0, fmt.Errorf("no node of the cluster is at %s; see `rdram status`", address)
	case 1:
		return matches[0].ID, nil
	default:
		return 0, fmt.Errorf("%d nodes have been at %s; name one by its incarnation, from `rdram status --json`", len(matches), address)
	}
}

// resolve returns every IP:port that host:port stands for, or nothing if the lookup fails.
func resolve(ctx context.Context, address string) (all []string) {
	host, port, _ := net.SplitHostPort(address)
	ips, _ := net.DefaultResolver.LookupHost(ctx, host)
	for _, ip := range ips {
		all = append(all, net.JoinHostPort(ip, port))
	}
	return all
}
