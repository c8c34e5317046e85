package membership

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
)

var errNoQuorum = errors.New("no leader answered, so the order may or may not stand; see `rdram status`. " +
	"If most voters are gone for good, use `rdram accept-loss --without-quorum`")

var ordersAboutANode = []proto.AdminCommand_Action{proto.AdminCommand_ACTION_DRAIN, proto.AdminCommand_ACTION_CANCEL_DRAIN, proto.AdminCommand_ACTION_REMOVE}

// Admin has the leader carry out an operator's order.
func (m *Member) Admin(ctx context.Context, request *proto.AdminCommand) (*proto.AdminResponse, error) {
	acceptsLoss := request.GetAction() == proto.AdminCommand_ACTION_ACCEPT_LOSS
	if m.replicator.Map() == nil && m.newestMap() != nil && acceptsLoss && request.GetWithoutQuorum() {
		if err := m.forceRestore(ctx); err != nil {
			return nil, err
		}
	} else if m.replicator.Map() == nil {
		return nil, errors.New("this node has not joined a cluster; see `rdram status`")
	}
	onward := &proto.AdminCommand{Action: request.GetAction(), Policy: request.GetPolicy(), Replicas: request.GetReplicas(), Forwarded: true}
	var id clustermap.NodeID
	if slices.Contains(ordersAboutANode, request.GetAction()) {
		var err error
		if id, err = m.find(ctx, request.GetNode()); err != nil {
			return nil, err
		}
		onward.Node = id.String()
	} else if acceptsLoss && request.GetWithoutQuorum() {
		if founder, err := m.refound(ctx); err != nil {
			return nil, err
		} else if founder != "" {
			return control.Call(ctx, founder, proto.NodeClient.Admin, request)
		}
	}
	// An election may be under way.
	patience := min(2*m.Lease(), 5*time.Second)
	for began := time.Now(); time.Since(began) < patience && ctx.Err() == nil && m.alive.Err() == nil; m.pause(m.RetryWait(100)) {
		response, err := m.carryOut(ctx, request, id)
		if errors.Is(err, coordinator.ErrTooSoon) {
			// The reports come with the renewals, however long the lease is.
			patience = 2 * m.Lease()
			continue
		}
		if response != nil || err != nil {
			return response, err
		}
		if leader := m.knownLeader(); leader != "" && leader != m.config.Address && !request.GetForwarded() {
			bounded, cancel := context.WithTimeout(ctx, 3*m.Lease())
			response, err := control.Call(bounded, leader, proto.NodeClient.Admin, onward)
			cancel()
			if _, refused := errors.AsType[*control.Refusal](err); refused || err == nil {
				return response, err
			}
		}
	}
	return nil, errNoQuorum
}

// carryOut returns neither a response nor an error if this node does not lead.
func (m *Member) carryOut(ctx context.Context, request *proto.AdminCommand, id clustermap.NodeID) (*proto.AdminResponse, error) {
	var accepted coordinator.AcceptedLoss
	committed, err := m.askForChange(ctx, func(c *coordinator.Coordinator, d *clustermap.Draft) (err error) {
		switch action := request.GetAction(); action {
		case proto.AdminCommand_ACTION_DRAIN, proto.AdminCommand_ACTION_CANCEL_DRAIN:
			return c.Drain(d, id, action == proto.AdminCommand_ACTION_DRAIN)
		case proto.AdminCommand_ACTION_REMOVE:
			return coordinator.Remove(d, id)
		case proto.AdminCommand_ACTION_ACCEPT_LOSS:
			accepted, err = c.AcceptLoss(d)
			return err
		case proto.AdminCommand_ACTION_GIVE_UP_KEYS:
			return c.GiveUpKeys(d)
		case proto.AdminCommand_ACTION_SET_POLICY:
			return coordinator.SetPolicy(d, request.GetPolicy())
		case proto.AdminCommand_ACTION_REMOVE_POLICY:
			return coordinator.RemovePolicy(d, string(request.GetPolicy().GetPrefix()))
		case proto.AdminCommand_ACTION_SET_REPLICAS:
			return c.SetReplicas(d, int(request.GetReplicas()))
		default:
			return fmt.Errorf("action %v is unknown", action)
		}
	})
	if err != nil || committed == nil {
		return nil, err
	}
	return &proto.AdminResponse{
		Incarnation: id.String(), MapVersion: committed.Version,
		EmptiedPartitions: uint32(accepted.Emptied), Fallbacks: fallbacks(committed, accepted),
	}, nil
}

// fallbacks names the nodes by their addresses, in the order of the map.
func fallbacks(committed *clustermap.Map, accepted coordinator.AcceptedLoss) (all []*proto.Fallback) {
	for _, member := range committed.Members {
		if partitions := accepted.Fallbacks[member.ID]; len(partitions) > 0 {
			all = append(all, &proto.Fallback{Address: member.Address, Partitions: partitions})
		}
	}
	return all
}

// find returns the member of an incarnation or an address, however that is spelled.
func (m *Member) find(ctx context.Context, name string) (clustermap.NodeID, error) {
	members := m.replicator.Map().Members
	if i := slices.IndexFunc(members, func(member clustermap.Member) bool { return member.ID.String() == name }); i >= 0 {
		return members[i].ID, nil
	}
	address, err := parse.Address(name)
	if err != nil {
		return 0, err
	}
	found := slices.DeleteFunc(slices.Clone(members), func(member clustermap.Member) bool { return member.Address != address })
	if len(found) == 0 {
		wanted := spellings(ctx, address)
		found = slices.DeleteFunc(slices.Clone(members), func(member clustermap.Member) bool {
			return !slices.ContainsFunc(spellings(ctx, member.Address), func(s string) bool { return slices.Contains(wanted, s) })
		})
	}
	switch len(found) {
	case 0:
		return 0, fmt.Errorf("no node of the cluster is at %s; see `rdram status`", address)
	case 1:
		return found[0].ID, nil
	default:
		return 0, fmt.Errorf("%d nodes have been at %s; name one by its incarnation, from `rdram status --json`", len(found), address)
	}
}

func spellings(ctx context.Context, address string) (all []string) {
	host, port, _ := net.SplitHostPort(address)
	ips, _ := net.DefaultResolver.LookupHost(ctx, host)
	for _, ip := range ips {
		all = append(all, net.JoinHostPort(ip, port))
	}
	return all
}

// refound starts agreement afresh on this node, from the newest map that any has, unless there is a quorum.
// Only the lowest survivor may, so that two orders make one quorum; any other returns its address.
func (m *Member) refound(ctx context.Context) (founder string, err error) {
	own := m.replicator.Map()
	answers := make([]*proto.MapResponse, len(own.Members))
	parallel.Each(len(answers), func(i int) {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		answers[i], _ = control.Call(ctx, own.Members[i].Address, proto.NodeClient.Map, &proto.MapRequest{})
	})
	// Restarted nodes may recall a newer map.
	m.restoration.refounding.Add(1)
	defer m.restoration.refounding.Add(-1)
	newest, recollections := m.recollect(ctx)
	for i, answer := range answers {
		if answer.GetCluster() != own.Cluster {
			continue
		} else if answer.GetLeased() {
			return "", nil
		}
		if newer, err := newest.Update(answer.GetMap()); err == nil {
			newest = newer
		}
		if member := own.Members[i]; founder == "" && member.ID < m.id && uint64(member.ID) == answer.GetIncarnation() {
			founder = member.Address
		}
	}
	if founder != "" {
		return founder, nil
	} else if newest.Member(m.id) == nil {
		return "", errors.New("the lowest surviving node was removed from the cluster; stop it and try again")
	}
	if slices.ContainsFunc(recollections, func(r *peer.HelloResponse) bool { return r.GetForcingQuorum() || r.GetLeased() }) {
		return "", errors.New("another node is starting a quorum; see `rdram status`")
	}
	if m.mayElect(recollections) && m.awaitLease(ctx, electionLeases*own.Lease) {
		return "", nil
	}
	if err := ctx.Err(); err != nil {
		return "", err
	}
	m.config.Logger.Warn("starting a new quorum, as ordered")
	if err := m.startEra(coordinator.ForceQuorum(newest, m.id)); err != nil {
		return "", err
	}
	// By then the nodes that are gone count as down.
	m.pause(clustermap.WithClockMargin(own.Lease) + own.Lease/2)
	return "", nil
}

// awaitLease reports whether the node has a lease within so long.
func (m *Member) awaitLease(ctx context.Context, patience time.Duration) bool {
	for began := time.Now(); m.replicator.LeaseLeft() <= 0; {
		if ctx.Err() != nil || time.Since(began) > patience || !m.pause(patience/100) {
			return false
		}
	}
	return true
}
