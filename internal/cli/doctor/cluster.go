package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const (
	// nodeTimeout bounds all checks of one node.
	nodeTimeout = 5 * time.Second
	// maxSkew is the default of a node's --clock-skew.
	maxSkew = 250 * time.Millisecond
	// nodesAtOnce is how many nodes are checked concurrently.
	nodesAtOnce = 16
)

// Unreachable returns the finding for a failure to connect, with the fix that suits err.
func Unreachable(level Level, err error) Finding {
	fix := "start a node, or name one with --addr; check that no firewall blocks its port"
	if errors.Is(err, kvstore.ErrDenied) {
		fix = "get a token and ca.pem from the cluster's admin, and set RDRAM_TOKEN_FILE and RDRAM_TLS_CA"
	}
	if errors.Is(err, kvstore.ErrDenied) && strings.Contains(err.Error(), "--allow-users") {
		fix = "run as the node's user, or have yours added to the node's --allow-users"
	}
	return Finding{"cluster", level, err.Error(), fix}
}

// CheckCluster asks the node at address for the cluster's health and members. It then connects to each running node
// with these client options, and checks the path, the clock and the node's own status.
func CheckCluster(ctx context.Context, address string, devices []string, options []client.Option) []Finding {
	status, err := control.Status(ctx, address)
	if err != nil {
		return []Finding{Unreachable(Failure, err)}
	}
	f := &findings{check: "cluster"}
	switch c := status.GetCluster(); c.GetHealth() {
	case "healthy":
		f.ok("healthy, with %d nodes", len(status.GetNodes()))
	case "degraded":
		f.add(Warning, "restart or remove the nodes that `rdram status` shows as down, or wait for the copying to end", "degraded: %s", strings.Join(c.GetProblems(), "; "))
	default:
		f.add(Failure, "start the nodes that `rdram status` shows as missing", "%s: %s", c.GetHealth(), strings.Join(c.GetProblems(), "; "))
	}
	rdma, _ := ucx.SelectDevices(devices) // Host.CheckUCX reports this error
	nodes := slices.DeleteFunc(status.GetNodes(), func(node *proto.NodeStatus) bool { return node.GetState() == "down" || node.GetState() == "stopped" })
	slices.SortFunc(nodes, func(a, b *proto.NodeStatus) int { return strings.Compare(a.GetAddress(), b.GetAddress()) })
	for some := range slices.Chunk(nodes, nodesAtOnce) {
		each := make([]findings, len(some))
		parallel.Each(len(some), func(i int) {
			ctx, cancel := context.WithTimeout(ctx, nodeTimeout)
			defer cancel()
			each[i].checkNode(ctx, some[i].GetAddress(), len(rdma) > 0, options...)
		})
		for i := range each {
			f.all = append(f.all, each[i].all...)
		}
	}
	return f.all
}

// checkNode connects to one node, and runs every check that concerns it. hasRDMA says whether this host has a device.
func (f *findings) checkNode(ctx context.Context, address string, hasRDMA bool, options ...client.Option) {
	f.check = "path"
	c, err := client.Dial(ctx, address, options...)
	if errors.Is(err, compat.ErrMismatch) {
		f.add(Failure, "use a client of the cluster's release, or drop --transport and --devices", "%s: %v", address, err)
		return
	} else if err != nil {
		f.add(Failure, "check the node's --advertise, any firewall, and your --transport and --devices", "%s: %v", address, err)
		return
	}
	defer c.Close()
	before := time.Now()
	node, err := statusAlone(ctx, address)
	if err != nil {
		f.add(Failure, "look at that node's log", "%s gives no status: %v", address, err)
		return
	}
	after := time.Now()
	f.path(c.Path(), node, hasRDMA)
	f.nics(c, node)
	f.routes(c.Path())
	f.clock(node, before, after)
	f.node(node)
}

// statusAlone returns a node's own status, for which it asks no other node.
func statusAlone(ctx context.Context, address string) (*proto.NodeStatus, error) {
	answer, err := control.Call(ctx, address, proto.NodeClient.Status, &proto.StatusRequest{Alone: true})
	if err != nil {
		return nil, err
	} else if len(answer.GetNodes()) == 0 {
		return nil, errors.New("its answer is empty")
	}
	return answer.GetNodes()[0], nil
}

// path reports the path to a node. If it is not one-sided, the fix names the most likely reason.
func (f *findings) path(p client.Path, node *proto.NodeStatus, hasRDMA bool) {
	text := fmt.Sprintf("%s by %v", node.GetAddress(), p)
	if len(p.Skipped) > 0 && !p.OneSided {
		text += "; skipped " + strings.Join(p.Skipped, "; ")
	}
	switch {
	case p.OneSided:
		f.ok("%s", text)
	case slices.ContainsFunc(p.Skipped, func(why string) bool { return strings.Contains(why, compat.ErrMismatch.Error()) }):
		f.add(Warning, "use a client of the cluster's release; until then calls are slow, and versions and KV caches do not work", "%s", text)
	case p.Emulated:
		f.add(Warning, "--emulate-rdma is only for development; start the node without it", "%s", text)
	case p.Checked:
		f.add(Warning, "only a read-write or admin token for all keys gets shared memory and RDMA", "%s", text)
	case slices.ContainsFunc(p.Skipped, func(why string) bool { return strings.Contains(why, "--shm-users") }):
		f.add(Warning, "add your user to the node's --shm-users", "%s", text)
	case slices.ContainsFunc(p.Skipped, func(why string) bool { return strings.Contains(why, "would emulate") }):
		f.add(Warning, "UCX cannot have these NICs read by themselves; on EFA, use an instance type with RDMA read", "%s", text)
	case !slices.Contains(node.GetPaths(), "shm"):
		f.add(Warning, "the node requires encryption, which rules out shared memory and RDMA; see its --require-encryption", "%s", text)
	case len(p.Skipped) == 0:
		f.add(Warning, "unless that is intended, drop --transport or --require-encryption, and their RDRAM_ variables", "%s", text)
	case !hasRDMA:
		f.add(Warning, "give this host an active RDMA device, or run beside the node", "%s", text)
	case len(node.GetRdmaDevices()) == 0:
		f.add(Warning, "the node uses no RDMA device; run `rdram doctor` on its host", "%s", text)
	default:
		f.add(Warning, "both ends have RDMA; check that they share a fabric, with `ucx_perftest` or `ibv_rc_pingpong`", "%s", text)
	}
}

// nics reports the node's RDMA ports, and warns of any port of this host that the session does without.
func (f *findings) nics(c *client.Client, node *proto.NodeStatus) {
	const fix = "check that port's cable, switch and error counters, and that it reaches the other host's port of the same name, or else the one in the same position"
	f.check = "nic"
	for _, nic := range node.GetNics() {
		if nic.GetFailures() > 0 {
			f.add(Warning, fix, "%s has %v", node.GetAddress(), nodeconn.NICOf(nic))
		} else {
			f.ok("%s has %v", node.GetAddress(), nodeconn.NICOf(nic))
		}
	}
	path := c.Path()
	for _, nic := range c.NICs() {
		isUsed := slices.ContainsFunc(path.UCXTransports, func(transport string) bool { return strings.HasSuffix(transport, "/"+nic.Name) })
		if path.Name == "ucx" && !isUsed {
			f.add(Warning, fix, "this host's %s does not reach %s", nic.Name, node.GetAddress())
		}
	}
}

// clock compares the node's clock with this host's. The node read its clock between before and after, so only a
// reading outside that interval counts as skew.
func (f *findings) clock(node *proto.NodeStatus, before, after time.Time) {
	const fix = "run chrony or another NTP client on both hosts; until then TTLs end early or late, and stock TensorStore may read stale data"
	f.check = "clock"
	theirs := time.UnixMilli(node.GetClockMillis())
	switch ahead, behind := theirs.Sub(after), before.Sub(theirs); {
	case ahead > maxSkew:
		f.add(Warning, fix, "%s is %v ahead of this host", node.GetAddress(), ahead.Round(time.Millisecond))
	case behind > maxSkew:
		f.add(Warning, fix, "%s is %v behind this host", node.GetAddress(), behind.Round(time.Millisecond))
	default:
		f.ok("%s is within %v of this host", node.GetAddress(), max(theirs.Sub(before), after.Sub(theirs)).Truncate(time.Millisecond)+time.Millisecond)
	}
}

// node warns of problems in a node's own status. It adds nothing for a node that has none.
func (f *findings) node(node *proto.NodeStatus) {
	const there = "run `rdram doctor --memory SIZE` on its host, as its user"
	f.check = "node"
	address, memory := node.GetAddress(), node.GetMemory()
	if !memory.GetPinned() {
		f.add(Warning, there, "%s has not pinned its memory", address)
	}
	if memory.GetHugePageBytes() < memory.GetTotalBytes()/10*9 {
		f.add(Warning, there, "%s has only %s of %s on huge pages", address, size(memory.GetHugePageBytes()), size(memory.GetTotalBytes()))
	}
	if disk := node.GetDisk(); disk.GetColdKeys() > 0 && disk.GetLoadedBytes() > memory.GetTotalBytes() {
		f.add(Warning, "give it more --memory, or add nodes", "%s has read %s back from its disk", address, size(disk.GetLoadedBytes()))
	}
	if node.GetUnindexedKeys() > 0 {
		f.add(Warning, "release old views, which keep the index from growing", "%s has %d keys whose gets need a request", address, node.GetUnindexedKeys())
	}
	for _, holder := range node.GetHolders() {
		if holder.GetQuarantined() {
			f.add(Warning, "resume or end that process", "%s has %s quarantined for %s", address, size(holder.GetHeldBytes()), Owner(holder))
		}
	}
	if end := node.GetCertificateExpires(); end != 0 && time.Until(time.Unix(end, 0)) < 30*24*time.Hour {
		f.add(Warning, "run `rdram secrets FOLDER --renew`, and send the nodes SIGHUP", "%s has %s", address, Access(node))
	}
}

// Owner describes a client that holds memory on a node: by its process if that is known, and by its token if it has one.
func Owner(h *proto.Holder) string {
	text := h.GetClient()
	if h.GetPid() != 0 {
		text = fmt.Sprintf("process %d of user %d", h.GetPid(), h.GetUid())
	}
	if h.GetToken() != "" {
		text += ", token " + h.GetToken()
	}
	return text
}

// Access describes whether a node requires tokens, and when its TLS certificate expires.
func Access(node *proto.NodeStatus) string {
	tokens, tls := "no tokens", "no TLS"
	if node.GetNeedsToken() {
		tokens = "tokens"
	}
	if end := node.GetCertificateExpires(); end != 0 {
		tls = "a certificate that expires on " + time.Unix(end, 0).UTC().Format(time.DateOnly)
	}
	return tokens + ", and " + tls
}
