package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// newPolicy returns `rdram policy` with its subcommands. Without one, it lists the policies.
func newPolicy() *cobra.Command {
	command := newPolicyList("policy")
	command.Short = "Show or change the mode, TTL, quota, replicas and backing of each prefix"
	command.Long = "Show or change the policies. A key follows the policy of its longest matching prefix, and the\n" +
		"prefix '' matches every key. A quota also counts the keys of longer prefixes."
	command.AddCommand(newPolicyList("ls"), newPolicySet(), newPolicyRemove())
	return command
}

// newPolicyList returns the command that lists policies. It is both `rdram policy` and `rdram policy ls`.
func newPolicyList(name string) *cobra.Command {
	command := &cobra.Command{Use: name, Short: "Show the policies, and how much each prefix uses", Args: cobra.NoArgs}
	conn := connectionFlags(command)
	asJSON := command.Flags().Bool("json", false, "print one JSON object per line")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		r, err := askStatus(ctx, conn)
		if err != nil {
			return err
		}
		policies := r.GetCluster().GetPolicies()
		if len(policies) == 0 { // a cluster always has the policy of the empty prefix
			return control.ErrNotJoined
		}
		if !*asJSON {
			return printf("%s", policyTable(policies))
		}
		for _, policy := range policies {
			if err := printJSON(os.Stdout, fieldsOf(policy.ProtoReflect())); err != nil {
				return err
			}
		}
		return nil
	})
	return command
}

// policyTable formats policies and their usage, for `rdram policy` and `rdram status`.
func policyTable(policies []*proto.PolicyStatus) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	hasBacking := slices.ContainsFunc(policies, func(p *proto.PolicyStatus) bool { return p.GetBacking() != "" })
	fmt.Fprint(table, "PREFIX\tMODE\tTTL\tQUOTA\tARRAYS\tKEYS\tUSED\tREPLICAS")
	if hasBacking {
		fmt.Fprint(table, "\tDIRTY\tBACKING")
	}
	fmt.Fprintln(table)
	for _, p := range policies {
		ttl, quota, arrays, used := "-", "-", "allowed", humanize.IBytes(p.GetUse().GetBytes())
		if p.GetTtlNanos() > 0 {
			ttl = time.Duration(p.GetTtlNanos()).String()
		}
		if p.GetQuotaBytes() > 0 {
			quota = humanize.IBytes(uint64(p.GetQuotaBytes()))
		}
		if (p.GetMode() == clustermap.ModeCache || p.GetTtlNanos() > 0) && !p.GetAllowArrays() {
			arrays = "refused"
		}
		if p.GetUse().GetCounting() {
			used += ", still counting"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%d", p.GetPrefix(), p.GetMode(), ttl, quota, arrays,
			humanize.Comma(int64(p.GetUse().GetKeys())), used, p.GetReplicas())
		if hasBacking {
			fmt.Fprint(table, backingColumns(p))
		}
		fmt.Fprintln(table)
	}
	_ = table.Flush() // a strings.Builder cannot fail
	return text.String()
}

// backingColumns formats what a policy has yet to write back, and where to.
func backingColumns(p *proto.PolicyStatus) string {
	if p.GetBacking() == "" {
		return "\t-\t-"
	}
	backing := quote(p.GetBacking())
	if p.GetDetaching() {
		backing += ", being removed"
	}
	return fmt.Sprintf("\t%s (%s)\t%s", humanize.Comma(int64(p.GetUse().GetDirtyKeys())), humanize.IBytes(p.GetUse().GetDirtyBytes()), backing)
}

// newPolicySet returns `rdram policy set`. The fields of the change are pointers, and a flag that was not given leaves
// its field nil. The leader then keeps that setting, so two admins who change different settings do not undo each other.
func newPolicySet() *cobra.Command {
	change := new(proto.PolicyChange)
	command := &cobra.Command{
		Use:   "set PREFIX",
		Short: "Make or change a prefix's policy",
		Long: "Make or change a prefix's policy, and wait until every node that is up follows it. Settings that you leave out\n" +
			"stay as they are. A new policy starts as a store with no TTL and no quota. A mode or quota also applies to existing keys.",
		Example: "  rdram policy set kv/ --mode cache --ttl 1h --quota 200GiB\n  rdram policy set kv/ --mode cache --replicas 1\n" +
			"  rdram policy set data/ --backing s3://bucket/path\n  rdram policy set checkpoints/ --mode store\n  rdram policy set '' --quota none",
		Args: cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	// SetMode on a throwaway policy only checks the name, so that a wrong one is found before connecting.
	flagOf(command, &change.Mode, func(text string) (*string, error) { return &text, new(clustermap.Policy).SetMode(text) },
		"mode", "mode", "", "store refuses writes when there is no room, and cache evicts", clustermap.ModeStore, clustermap.ModeCache)
	flagOf(command, &change.TtlNanos, orNone(parse.Duration), "ttl", "duration", "", "the default TTL of later writes, such as 90s or 7d, or none")
	flagOf(command, &change.QuotaBytes, orNone(parse.Size), "quota", "size", "", "the most bytes of keys, meta and values, counting one replica of each, or none")
	flagOf(command, &change.Replicas, parsePolicyReplicas, "replicas", "count", "", "1 to keep a cache's later writes on one node only, or all", "1", "all")
	arrays := command.Flags().Bool("allow-arrays", false, "allow Zarr arrays here, although an evicted or expired chunk reads as the fill value")
	flagOf(command, &change.Backing, parseBacking, "backing", "url", "",
		"the folder in a bucket, s3://BUCKET/PATH or gs://BUCKET/PATH, that the keys are read from and written back to, or none")
	force := command.Flags().Bool("force", false, "with --backing none, give up the writes that the bucket lacks")
	command.MarkFlagsOneRequired("mode", "ttl", "quota", "replicas", "allow-arrays", "backing")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		change.Prefix = []byte(args[0])
		if command.Flags().Changed("allow-arrays") {
			change.AllowArrays = arrays
		}
		if *force && (change.Backing == nil || change.GetBacking() != "") {
			return usageError{errors.New("--force is only for --backing none")}
		}
		if change.Backing != nil {
			return changeBacking(ctx, conn, change, *force)
		}
		return changePolicy(ctx, conn, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: change})
	})
	return command
}

// parsePolicyReplicas reads the value of --replicas. 0 stands for all of the cluster's.
func parsePolicyReplicas(text string) (*uint32, error) {
	text = strings.TrimSpace(text)
	if strings.EqualFold(text, "all") {
		return new(uint32), nil
	}
	count, err := strconv.ParseUint(text, 10, 32)
	if err != nil || count == 0 {
		return nil, errors.New("give 1, or all for as many as the cluster has")
	}
	return new(uint32(count)), nil
}

// newPolicyRemove returns `rdram policy rm`. The keys under the prefix get another policy, so it needs the same check of
// arrays as a change does.
func newPolicyRemove() *cobra.Command {
	command := &cobra.Command{
		Use:     "rm PREFIX",
		Aliases: []string{"remove"},
		Short:   "Remove a prefix's policy, so that its keys follow the policy of a shorter prefix",
		Args:    cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	command.RunE = action(func(ctx context.Context, args []string) error {
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_REMOVE_POLICY, Policy: &proto.PolicyChange{Prefix: []byte(args[0])}}
		return changePolicy(ctx, conn, request)
	})
	return command
}

// changePolicy sets or removes a policy, and waits until the nodes follow it. The checks before that are not atomic with the change.
func changePolicy(ctx context.Context, conn *connection, command *proto.AdminCommand) error {
	err := conn.withAnyPath(ctx, func(ctx context.Context, store *client.Client) error { return checkPolicyChange(ctx, store, command) })
	if err != nil {
		return err
	}
	return sendAdmin(ctx, conn, command, awaitMap)
}
