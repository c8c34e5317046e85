package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// newPolicy returns `rdram policy` with its subcommands. Without one, it lists the policies.
func newPolicy() *cobra.Command {
	command := newPolicyList("policy")
	command.Short = "Show or change the mode, TTL and quota of each prefix"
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
	fmt.Fprintln(table, "PREFIX\tMODE\tTTL\tQUOTA\tARRAYS\tKEYS\tUSED")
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
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", p.GetPrefix(), p.GetMode(), ttl, quota, arrays, humanize.Comma(int64(p.GetUse().GetKeys())), used)
	}
	_ = table.Flush() // a strings.Builder cannot fail
	return text.String()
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
		Example: "  rdram policy set kv/ --mode cache --ttl 1h --quota 200GiB\n  rdram policy set checkpoints/ --mode store\n  rdram policy set '' --quota none",
		Args:    cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	// SetMode on a throwaway policy only checks the name, so that a wrong one is found before connecting.
	flagOf(command, &change.Mode, func(text string) (*string, error) { return &text, new(clustermap.Policy).SetMode(text) },
		"mode", "mode", "", "store refuses writes when there is no room, and cache evicts", clustermap.ModeStore, clustermap.ModeCache)
	flagOf(command, &change.TtlNanos, orNone(parse.Duration), "ttl", "duration", "", "the default TTL of later writes, such as 90s or 7d, or none")
	flagOf(command, &change.QuotaBytes, orNone(parse.Size), "quota", "size", "", "the most bytes of keys, meta and values, counting one replica of each, or none")
	arrays := command.Flags().Bool("allow-arrays", false, "allow Zarr arrays here, although an evicted or expired chunk reads as the fill value")
	command.MarkFlagsOneRequired("mode", "ttl", "quota", "allow-arrays")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		change.Prefix = []byte(args[0])
		if command.Flags().Changed("allow-arrays") {
			change.AllowArrays = arrays
		}
		return changePolicy(ctx, conn, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: change})
	})
	return command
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

// changePolicy sets or removes a policy, and waits until the nodes follow it.
//
// A policy that evicts or expires keys refuses Zarr arrays, so an array that has lost chunks under it cannot be read.
// If the change ended that refusal, the lost chunks would read as the fill value although nobody had accepted that. So
// changePolicy first fails if there is such an array. The check is not atomic with the change.
func changePolicy(ctx context.Context, conn *connection, command *proto.AdminCommand) error {
	err := conn.with(ctx, func(ctx context.Context, store *client.Client) error { return checkArrays(ctx, store, command) })
	if err != nil {
		return err
	}
	return sendAdmin(ctx, conn, command, awaitMap)
}

// checkArrays computes the policies that command would produce, and fails if they would stop refusing an existing
// array without allowing arrays explicitly.
func checkArrays(ctx context.Context, store *client.Client, command *proto.AdminCommand) error {
	m, _, err := control.FetchMap(ctx, store.Path().Address)
	if err != nil {
		return err
	}
	prefix := string(command.GetPolicy().GetPrefix())
	var changed clustermap.Policies
	switch {
	case command.GetAction() == proto.AdminCommand_ACTION_SET_POLICY:
		changed, err = m.Policies.Changed(command.GetPolicy())
	case prefix == "":
		return nil // the leader refuses to remove that policy, and says why
	default:
		changed = m.Policies.Without(prefix)
	}
	stopsRefusing := func(key string) bool {
		before, after := m.Policies.Of(key), changed.Of(key)
		return before.RefusesArrays() && !after.RefusesArrays() && !after.AllowArrays
	}
	// Only the keys that follow the prefix's own policy change, so the prefix stands for all of them.
	if err != nil || !stopsRefusing(prefix) {
		return err
	}
	return refuseArrays(ctx, store, prefix, stopsRefusing)
}

// refuseArrays fails if the store has an array with an affected key under prefix. The array's metadata may lie under
// the prefix, or above it if the prefix covers only chunks.
func refuseArrays(ctx context.Context, store *client.Client, prefix string, affected func(key string) bool) error {
	refuse := func(metadata string) error {
		return fmt.Errorf("the array of %s may have lost chunks under the present policy, which would now read as the fill value; "+
			"remove it, or accept that with `rdram policy set PREFIX --allow-arrays`", quote(metadata))
	}
	// No chunk may be left under a prefix such as "scan/c/", so ask about a made-up chunk.
	for _, owner := range zarrkey.Owners(zarrkey.Folder(prefix) + "0") {
		if _, err := store.Stat(ctx, owner); err == nil {
			return refuse(owner)
		}
	}
	for entry, err := range request.Entries(ctx, store, kvstore.Query{Prefix: prefix}) {
		if err != nil {
			return err
		}
		if zarrkey.IsMetadata(entry.Key) && affected(entry.Key) {
			return refuse(entry.Key)
		}
	}
	return nil
}
