package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

func newLs() *cobra.Command {
	var q kvstore.Query
	var limit uint
	var long, null, asJSON bool
	command := &cobra.Command{
		Use:     "ls [PREFIX]",
		Short:   "List keys in order, one to a line",
		Long:    "List keys in order, one to a line. A key that is not plain text is printed as a quoted Go string.",
		Example: "  rdram ls run7/ --delimiter / --long",
		Args:    cobra.MaximumNArgs(1),
	}
	conn := connectionFlags(command)
	flags := command.Flags()
	flags.StringVarP(&q.Delimiter, "delimiter", "d", "", "fold keys at this text, as folders do at /")
	flags.StringVar(&q.Start, "start", "", "begin at this key")
	flags.StringVar(&q.End, "end", "", "stop before this key")
	flags.UintVar(&limit, "limit", 0, "print at most so many")
	flags.BoolVarP(&long, "long", "l", false, "print size and generation too")
	flags.BoolVarP(&null, "null", "0", false, "print keys as they are, each ended by a zero byte")
	flags.BoolVar(&asJSON, "json", false, "print a JSON object to a line")
	command.MarkFlagsMutuallyExclusive("long", "null", "json")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		if len(args) == 1 {
			q.Prefix = args[0]
		}
		show := printKey
		switch {
		case asJSON:
			show = printEntryJSON
		case long:
			show = printLong
		case null && !isTerminal(os.Stdout):
			show = printRaw
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			out := bufio.NewWriter(os.Stdout)
			err := list(ctx, store, q, limit, func(e kvstore.Entry) error { return show(out, e) })
			return cmp.Or(err, out.Flush())
		})
	})
	return command
}

func list(ctx context.Context, store *client.Client, q kvstore.Query, limit uint, show func(kvstore.Entry) error) error {
	var seen uint
	for entry, err := range request.Entries(ctx, store, q) {
		if err != nil {
			return err
		}
		seen++
		if limit > 0 && seen > limit {
			break
		}
		if err := show(entry); err != nil {
			return err
		}
	}
	return nil
}

func printKey(w io.Writer, e kvstore.Entry) error {
	_, err := fmt.Fprintln(w, quote(e.Key))
	return err
}

func printRaw(w io.Writer, e kvstore.Entry) error {
	_, err := io.WriteString(w, e.Key+"\x00")
	return err
}

func printLong(w io.Writer, e kvstore.Entry) error {
	var size, generation any = e.Info.Size, e.Info.Generation
	if e.IsPrefix {
		size, generation = "-", "-"
	}
	_, err := fmt.Fprintf(w, "%13v  %-32v  %s\n", size, generation, quote(e.Key))
	return err
}
