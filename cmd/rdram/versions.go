package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/versions"
)

// This file has `rdram versions`, and those of its subcommands that are about a name. versions_keys.go has the ones that read
// and write the keys of a version.

// newVersions returns `rdram versions` with its subcommands.
func newVersions() *cobra.Command {
	command := &cobra.Command{
		Use:   "versions",
		Short: "Change many keys at once, and read them as of one commit",
		Long: "A name has versions, and each version has keys of its own. A commit changes any number of them at once.\n" +
			"A name keeps its last three versions and those with a tag. `rdram rm NAME` deletes them all.",
		Example: "  rdram versions commit model ./exported --tag best\n  rdram versions get model config.json --at best",
		Args:    cobra.NoArgs,
		RunE:    func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	command.AddCommand(newVersionsLog(), newVersionsCommit(), newVersionsLs(), newVersionsGet(), newVersionsWait(),
		newVersionsTag(), newVersionsUntag(), newVersionsKeep())
	return command
}

// onName gives a command the connection flags and its work, whose first argument is a name. verb is for its errors.
func onName(command *cobra.Command, verb string, work func(ctx context.Context, store *client.Client, args []string) error) *cobra.Command {
	conn := connectionFlags(command)
	command.ValidArgsFunction = conn.completeKey
	command.RunE = conn.action(func(ctx context.Context, store *client.Client, args []string) error {
		return about(verb, args[0], work(ctx, store, args))
	})
	return command
}

// atFlag adds the flag that chooses a version.
func atFlag(command *cobra.Command, which *versions.Selector) {
	flagOf(command, which, versions.ParseSelector, "at", "version", "", "the version's number or tag (default: the latest)")
}

// versionJSON is one version in the output of --json. Scripts depend on its field names.
type versionJSON struct {
	Version uint64    `json:"version"`
	Time    time.Time `json:"time"`
	Keys    int64     `json:"keys"`
	Bytes   int64     `json:"bytes"`
	Tags    []string  `json:"tags"`
	Meta    []byte    `json:"meta_base64,omitempty"`
}

func newVersionsLog() *cobra.Command {
	command := &cobra.Command{Use: "log NAME", Short: "List the versions that a name keeps, from the oldest", Args: cobra.ExactArgs(1)}
	asJSON := command.Flags().Bool("json", false, "print one JSON object per line")
	return onName(command, "list the versions of", func(ctx context.Context, store *client.Client, args []string) error {
		all, err := versions.List(ctx, store, args[0])
		if err != nil {
			return err
		} else if len(all) == 0 {
			return compound.ErrNoVersion
		} else if !*asJSON {
			return printf("%s", versionTable(all))
		}
		for _, v := range all {
			if err := printJSON(os.Stdout, versionJSON{v.Number, v.Time.UTC(), v.Keys, v.Bytes, append([]string{}, v.Tags...), v.Meta}); err != nil {
				return err
			}
		}
		return nil
	})
}

func versionTable(all []versions.Version) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "VERSION\tTIME\tKEYS\tSIZE\tTAGS\tMETA")
	for _, v := range all {
		tags, meta := "-", "-"
		if len(v.Tags) > 0 {
			tags = strings.Join(v.Tags, ",")
		}
		if len(v.Meta) > 0 {
			meta = quote(string(v.Meta))
		}
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\n",
			v.Number, v.Time.Format(time.RFC3339), humanize.Comma(v.Keys), humanize.IBytes(uint64(v.Bytes)), tags, meta)
	}
	_ = table.Flush() // text is in memory
	return text.String()
}

func newVersionsWait() *cobra.Command {
	command := &cobra.Command{
		Use:     "wait NAME",
		Short:   "Wait until a name has a newer version, and print its number",
		Example: "  version=$(rdram versions wait model --after \"$version\")",
		Args:    cobra.ExactArgs(1),
	}
	var after uint64
	flagOf(command, &after, func(text string) (uint64, error) {
		if strings.TrimSpace(text) == "" { // A script's loop can start with an unset variable.
			return 0, nil
		}
		return strconv.ParseUint(strings.TrimSpace(text), 10, 64)
	}, "after", "number", "", "the version that you have seen (default: wait for any)")
	return onName(command, "wait for", func(ctx context.Context, store *client.Client, args []string) error {
		v, err := versions.Wait(ctx, store, args[0], after)
		if err != nil {
			return err
		}
		return printf("%d\n", v.Number)
	})
}

// nameAndTag checks the arguments NAME TAG.
var nameAndTag = cobra.MatchAll(cobra.ExactArgs(2), func(_ *cobra.Command, args []string) error { return compound.CheckTag(args[1]) })

func newVersionsTag() *cobra.Command {
	command := &cobra.Command{Use: "tag NAME TAG", Short: "Give a version a tag, and so keep it", Args: nameAndTag}
	var which versions.Selector
	atFlag(command, &which)
	return onName(command, "tag", func(ctx context.Context, store *client.Client, args []string) error {
		return versions.Tag(ctx, store, args[0], which, args[1])
	})
}

func newVersionsUntag() *cobra.Command {
	command := &cobra.Command{Use: "untag NAME TAG", Short: "Remove a tag, and drop its version if nothing else keeps that", Args: nameAndTag}
	return onName(command, "untag", func(ctx context.Context, store *client.Client, args []string) error {
		return versions.Untag(ctx, store, args[0], args[1])
	})
}

// parseKeep parses how many versions a name is to keep.
func parseKeep(text string) (int, error) {
	count, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil {
		return 0, fmt.Errorf("%.100q is not a number of versions", text)
	}
	return count, compound.CheckKeep(count)
}

func newVersionsKeep() *cobra.Command {
	var count int
	command := &cobra.Command{
		Use:   "keep NAME COUNT",
		Short: "Set how many of its last versions a name keeps, and drop the older ones that have no tag",
		Args: cobra.MatchAll(cobra.ExactArgs(2), func(_ *cobra.Command, args []string) (err error) {
			count, err = parseKeep(args[1])
			return err
		}),
	}
	return onName(command, "set the versions of", func(ctx context.Context, store *client.Client, args []string) error {
		return versions.Keep(ctx, store, args[0], count)
	})
}
