package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/cli/doctor"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/proto"
)

// printStatus prints a report for people: a headline, the nodes, the policies, any problems and moves, and this
// client's path. It adds each node's details if verbose is set or there is only one node.
func printStatus(r report, verbose bool) error {
	var text strings.Builder
	c := r.GetCluster()
	nodes := slices.SortedFunc(slices.Values(r.GetNodes()), func(a, b *proto.NodeStatus) int { return cmp.Compare(a.GetAddress(), b.GetAddress()) })
	fmt.Fprintf(&text, "%s\n\n", headline(c, nodes))
	writeNodeTable(&text, nodes)
	if len(c.GetPolicies()) > 0 {
		text.WriteString("\n" + policyTable(c.GetPolicies()))
	}
	writeBlockTable(&text, c.GetPolicies())
	if len(c.GetProblems())+len(c.GetMoves()) > 0 {
		text.WriteString("\n")
	}
	for _, problem := range c.GetProblems() {
		fmt.Fprintln(&text, problem)
	}
	if names := lostKeyNames(r.StatusResponse); len(names) > 0 {
		fmt.Fprintln(&text, "lost keys:", someKeys(names, c.GetLostKeys()))
	}
	for _, move := range c.GetMoves() {
		verb := "copying"
		if move.GetHandover() {
			verb = "handing over"
		}
		fmt.Fprintf(&text, "%s %d partitions from %s to %s\n", verb, move.GetPartitions(), move.GetFrom(), move.GetTo())
	}
	writeUpgrade(&text, c, nodes)
	for _, node := range nodes {
		for _, holder := range node.GetHolders() {
			if holder.GetQuarantined() {
				fmt.Fprintf(&text, "%s has %s quarantined for %s\n", node.GetAddress(), humanize.IBytes(holder.GetHeldBytes()), doctor.Owner(holder))
			}
		}
	}
	row := func(name, format string, args ...any) {
		fmt.Fprintf(&text, "%-12s %s\n", name, fmt.Sprintf(format, args...))
	}
	for _, node := range nodes {
		if node.GetMemory() != nil && (verbose || len(nodes) == 1) {
			text.WriteString("\n")
			writeDetail(row, node)
		}
	}
	text.WriteString("\n")
	row("this client", "%v to %s", r.path, r.path.Address)
	for _, nic := range r.nics {
		row("", "%v", nic)
	}
	for _, reason := range r.path.Skipped {
		row("", "skipped %s", reason)
	}
	return printf("%s", text.String())
}

// writeUpgrade says how far an upgrade has got. It writes nothing unless some node speaks a later protocol than the active
// one, or an operator has fixed that.
func writeUpgrade(w io.Writer, c *proto.ClusterStatus, nodes []*proto.NodeStatus) {
	var older []string
	for _, node := range nodes {
		if node.GetProtocolMax() <= c.GetProtocol() {
			older = append(older, node.GetAddress())
		}
	}
	const maxNamed = 5
	switch {
	case c.GetProtocolFixed():
		fmt.Fprintf(w, "\nthe cluster keeps to protocol %d until you run `rdram protocol auto`\n", c.GetProtocol())
	case c.GetProtocol() == 0 || len(older) == len(nodes):
	case len(older) == 0:
		fmt.Fprintf(w, "\nall nodes are upgraded, and the cluster still uses protocol %d; `rdram protocol auto` raises it now\n", c.GetProtocol())
	case len(older) <= maxNamed:
		fmt.Fprintf(w, "\nthe cluster uses protocol %d until these nodes are upgraded: %s\n", c.GetProtocol(), strings.Join(older, ", "))
	default:
		fmt.Fprintf(w, "\nthe cluster uses protocol %d until %d more nodes are upgraded\n", c.GetProtocol(), len(older))
	}
}

// headline sums up the cluster in one line. A node that did not answer has no memory status. If such a node is a
// primary, its keys are not counted, so the total is a lower bound.
func headline(c *proto.ClusterStatus, nodes []*proto.NodeStatus) string {
	line := fmt.Sprintf("%s: cluster %q", c.GetHealth(), c.GetName())
	if c.GetPartitions() == 0 {
		return line
	}
	answering := slices.DeleteFunc(slices.Clone(nodes), func(node *proto.NodeStatus) bool { return node.GetMemory() == nil })
	keys := humanize.Comma(int64(c.GetKeys()))
	if slices.ContainsFunc(nodes, func(node *proto.NodeStatus) bool { return node.GetMemory() == nil && node.GetPrimaryPartitions() > 0 }) {
		keys = "at least " + keys
	}
	line += fmt.Sprintf(", %d of %d nodes up, %s keys, replicas: %d", len(answering), len(nodes), keys, c.GetReplicas())
	if c.GetMovingPartitions() > 0 {
		line += fmt.Sprintf(", %d partitions moving", c.GetMovingPartitions())
	}
	if c.GetStagedBytes() > 0 {
		line += fmt.Sprintf(", %s staged", humanize.IBytes(c.GetStagedBytes()))
	}
	if c.GetRetainedBytes() > 0 {
		line += fmt.Sprintf(", %s retained for readers", humanize.IBytes(c.GetRetainedBytes()))
	}
	return line
}

// writeNodeTable writes one row for each node, with dashes for what a node that did not answer would have reported.
func writeNodeTable(w io.Writer, nodes []*proto.NodeStatus) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NODE\tSTATE\tRAFT\tZONE\tMEMORY\tDISK\tKEYS\tPARTITIONS\tPRIMARY\tTRANSPORTS\tREADS/S\tWRITES/S\tWRITTEN/S")
	for _, node := range nodes {
		role := "-"
		if node.GetLeader() {
			role = "leader"
		} else if node.GetVoter() {
			role = "voter"
		}
		memory, disk, keys, transports, rates := "-", "-", "-", "-", "-\t-\t-"
		if d := node.GetDisk(); d != nil {
			disk = humanize.IBytes(d.GetUsedBytes()) + " of " + humanize.IBytes(d.GetLimitBytes())
		}
		if node.GetMemory() != nil {
			r := node.GetRates()
			memory = humanize.IBytes(node.GetPool().GetUsedBytes()+node.GetMemory().GetIndexBytes()) + " of " + humanize.IBytes(node.GetMemory().GetTotalBytes())
			keys, transports = humanize.Comma(int64(node.GetKeys())), strings.Join(slices.Concat(node.GetPaths(), node.GetRdmaDevices()), ",")
			rates = fmt.Sprintf("%d\t%d\t%s", r.GetReads(), r.GetWrites(), humanize.IBytes(r.GetWrittenBytes()))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%d\t%d\t%s\t%s\n", node.GetAddress(), node.GetState(), role, cmp.Or(node.GetZone(), "-"),
			memory, disk, keys, node.GetPartitions(), node.GetPrimaryPartitions(), transports, rates)
	}
	_ = table.Flush() // w is in memory
}

// writeBlockTable writes a row for each policy under which a KV cache has been used, and nothing if there is none.
func writeBlockTable(w io.Writer, policies []*proto.PolicyStatus) {
	policies = slices.DeleteFunc(slices.Clone(policies), func(p *proto.PolicyStatus) bool {
		return p.GetUse().GetBlockHits()+p.GetUse().GetBlockMisses()+p.GetUse().GetBlockStoredBytes() == 0
	})
	if len(policies) == 0 {
		return
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nKV CACHE\tHITS\tMISSES\tLOADED\tSTORED")
	for _, p := range policies {
		use := p.GetUse()
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", p.GetPrefix(), humanize.Comma(int64(use.GetBlockHits())), humanize.Comma(int64(use.GetBlockMisses())),
			humanize.IBytes(use.GetBlockLoadedBytes()), humanize.IBytes(use.GetBlockStoredBytes()))
	}
	_ = table.Flush() // w is in memory
}

// writeDetail describes the memory, disk and connections of a node that answered, by calling row for each line.
func writeDetail(row func(name, format string, args ...any), node *proto.NodeStatus) {
	size := humanize.IBytes
	memory, pool := node.GetMemory(), node.GetPool()
	pinned := "pinned"
	if !memory.GetPinned() {
		pinned = "not pinned"
	}
	row("node", "%s, version %s, up %v", node.GetAddress(), node.GetVersion(), time.Duration(node.GetUptimeSeconds())*time.Second)
	row("keys", "%s; those in memory take %s with their values", humanize.Comma(int64(node.GetKeys())), size(pool.GetPayloadBytes()))
	if node.GetUnindexedKeys() > 0 {
		row("", "%d are outside the index, so their gets need the node", node.GetUnindexedKeys())
	}
	row("memory", "%s: %s used, %s free, %s index", size(memory.GetTotalBytes()), size(pool.GetUsedBytes()),
		size(pool.GetCapacityBytes()-pool.GetUsedBytes()), size(memory.GetIndexBytes()))
	if d := node.GetDisk(); d != nil {
		row("disk", "%s: %s used, %s keys only there, durability %s, %d writes on their way", size(d.GetLimitBytes()), size(d.GetUsedBytes()),
			humanize.Comma(int64(d.GetColdKeys())), d.GetDurability(), d.GetPendingWrites())
		row("", "%s spilled, %s loaded, %s scrubbed, %d reads found damage", size(d.GetSpilledBytes()), size(d.GetLoadedBytes()),
			size(d.GetScrubbedBytes()), d.GetDamagedReads())
	}
	if node.GetEvictedKeys()+node.GetExpiredKeys() > 0 {
		row("removed", "%s keys evicted, %s expired", humanize.Comma(int64(node.GetEvictedKeys())), humanize.Comma(int64(node.GetExpiredKeys())))
	}
	row("pages", "%s, %s huge, NUMA %s, regions: %d", pinned, size(memory.GetHugePageBytes()), memory.GetNuma(), memory.GetRegions())
	row("held", "%s for clients, %s of it quarantined", size(pool.GetHeldBytes()), size(pool.GetQuarantinedBytes()))
	for _, holder := range node.GetHolders() {
		row("", "%s by %s", size(holder.GetHeldBytes()), doctor.Owner(holder))
	}
	row("access", "%s", doctor.Access(node))
	row("compaction", "%d runs, %s moved", pool.GetCompactions(), size(pool.GetMovedBytes()))
	row("sessions", "%d", node.GetSessions())
	row("paths", "%s; RDMA devices: %s", strings.Join(node.GetPaths(), ", "), cmp.Or(strings.Join(node.GetRdmaDevices(), ", "), "none"))
	for _, nic := range node.GetNics() {
		row("", "%v, sessions: %d", nodeconn.NICOf(nic), nic.GetSessions())
	}
	if len(node.GetPeerPaths()) > 0 {
		row("to nodes", "%s", strings.Join(node.GetPeerPaths(), ", "))
	}
}
