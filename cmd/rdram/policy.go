package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

func newPolicy() *cobra.Command {
	command := newPolicyList("policy")
	command.Short = "Show or change what is done with the keys of each prefix"
	command.Long = "Show or change the policies. A key has that of the longest prefix that it starts with; every\n" +
		"key starts with ''. A quota also counts the keys of longer prefixes."
	command.AddCommand(newPolicyList("ls"), newPolicySet(), newPolicyRemove())
	return command
}

func newPolicyList(name string) *cobra.Command {
	var asJSON bool
	command := &cobra.Command{Use: name, Short: "Show the policies, and what each prefix holds", Args: cobra.NoArgs}
	conn := connectionFlags(command)
	command.Flags().BoolVar(&asJSON, "json", false, "print a JSON object to a line")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		r, err := askStatus(ctx, conn)
		policies := r.GetCluster().GetPolicies()
		if err == nil && len(policies) == 0 {
			return errors.New("this node has not joined a cluster; see `rdram status`")
		} else if err == nil && !asJSON {
			return writePolicies(escapingWriter{os.Stdout}, policies)
		}
		for i := 0; i < len(policies) && err == nil; i++ {
			err = printJSON(os.Stdout, fieldsOf(policies[i].ProtoReflect()))
		}
		return err
	})
	return command
}

func writePolicies(w io.Writer, policies []*proto.PolicyStatus) error {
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
	_ = table.Flush() // to memory
	_, err := io.WriteString(w, text.String())
	return err
}

func isNone(text string) bool {
	return slices.Contains([]string{"none", "never", "off", "0"}, strings.ToLower(strings.TrimSpace(text)))
}

// orNone reads a limit, of which 0 is none.
func orNone[T ~int64](read func(string) (T, error)) func(string) (*int64, error) {
	return func(text string) (*int64, error) {
		if isNone(text) {
			return new(int64), nil
		}
		value, err := read(text)
		return new(int64(value)), err
	}
}

func newPolicySet() *cobra.Command {
	var arrays bool
	change := new(proto.PolicyChange)
	command := &cobra.Command{
		Use:   "set PREFIX",
		Short: "Make or change a prefix's policy",
		Long: "Make or change a prefix's policy, and wait until every node that is up follows it. What is not named stays as\n" +
			"it is; a new policy is a store with no TTL and no quota. A mode or quota also applies to the keys that are there.",
		Example: "  rdram policy set kv/ --mode cache --ttl 1h --quota 200GiB\n  rdram policy set checkpoints/ --mode store\n  rdram policy set '' --quota none",
		Args:    cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	flagOf(command, &change.Mode, func(text string) (*string, error) { return &text, new(clustermap.Policy).SetMode(text) },
		"mode", "mode", "", "store refuses writes when there is no room, and cache evicts", clustermap.ModeStore, clustermap.ModeCache)
	flagOf(command, &change.TtlNanos, orNone(parse.Duration), "ttl", "duration", "", "of later writes that name none, such as 90s or 7d; or none")
	flagOf(command, &change.QuotaBytes, orNone(parse.Size), "quota", "size", "", "the most bytes of keys, meta and values, each counted once; or none")
	command.Flags().BoolVar(&arrays, "allow-arrays", false, "let arrays use the prefix although a lost chunk reads as the fill value")
	command.MarkFlagsOneRequired("mode", "ttl", "quota", "allow-arrays")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		if change.Prefix = []byte(args[0]); command.Flags().Changed("allow-arrays") {
			change.AllowArrays = &arrays
		}
		return changePolicy(ctx, conn, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: change})
	})
	return command
}

func newPolicyRemove() *cobra.Command {
	command := &cobra.Command{
		Use:     "rm PREFIX",
		Aliases: []string{"remove"},
		Short:   "Remove a prefix's policy, so that its keys have that of a shorter one",
		Args:    cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	command.RunE = action(func(ctx context.Context, args []string) error {
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_REMOVE_POLICY, Policy: &proto.PolicyChange{Prefix: []byte(args[0])}}
		return changePolicy(ctx, conn, request)
	})
	return command
}

func fetchMap(ctx context.Context, address string) (*clustermap.Map, error) {
	answer, err := control.Call(ctx, address, proto.NodeClient.Map, &proto.MapRequest{})
	if err != nil {
		return nil, err
	} else if len(answer.GetMap()) == 0 {
		return nil, errors.New("this node has not joined a cluster; see `rdram status`")
	}
	var none *clustermap.Map
	return none.Update(answer.GetMap())
}

// awaitMap returns once each member has the map of an order, or has had the time to lose its lease.
func awaitMap(ctx context.Context, address string, response *proto.AdminResponse) error {
	m, err := fetchMap(ctx, address)
	if err != nil {
		return fmt.Errorf("the change is made, but some nodes may not follow it yet: %w", err)
	}
	bounded, cancel := context.WithTimeout(ctx, clustermap.WithClockMargin(m.Lease))
	defer cancel()
	parallel.Each(len(m.Members), func(i int) {
		for member := m.Members[i]; !member.Down && bounded.Err() == nil; time.Sleep(2 * time.Millisecond) {
			// A node sends a map only if it has a newer one.
			answer, _ := control.Call(bounded, member.Address, proto.NodeClient.Map, &proto.MapRequest{Cluster: m.Cluster, Version: response.GetMapVersion() - 1})
			if len(answer.GetMap()) > 0 {
				return
			}
		}
	})
	return ctx.Err()
}
