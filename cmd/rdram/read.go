package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// This file has the commands that read keys: get, stat, wait and ls.

// newGet returns `rdram get`. It opens the value before the file, so a missing key or a failed condition leaves the file
// untouched. It streams the value, which therefore need not fit in this process.
func newGet() *cobra.Command {
	var byteRange, condition kvstore.ReadOption
	command := &cobra.Command{
		Use:   "get KEY [FILE]",
		Short: "Write a key's value to a file, or to standard output",
		Long: "Write a key's value to a file, or to standard output. A file is replaced only once\n" +
			"the whole value has arrived. On a terminal, control characters are spelled out.",
		Example: "  rdram get run7/weights weights.bin\n  rdram get run7/weights --range 0:1KiB | xxd",
		Args:    cobra.RangeArgs(1, 2),
	}
	conn := connectionFlags(command)
	flagOf(command, &byteRange, parseRange, "range", "START:END", "", "bytes to read; END is exclusive, either may be left out, and -N: is the last N")
	clamp := command.Flags().Bool("clamp", false, "shorten a range that runs past the end of the value, instead of failing")
	generationFlag(command, &condition, kvstore.IfMatch)
	command.ValidArgsFunction = conn.completeKey
	command.RunE = conn.action(func(ctx context.Context, store *client.Client, args []string) error {
		opts := []kvstore.ReadOption{byteRange, condition}
		if *clamp {
			opts = append(opts, kvstore.Clamp())
		}
		value, _, err := store.NewReader(ctx, args[0], opts...)
		if err != nil {
			return about("get", args[0], err)
		}
		defer value.Close()
		return about("get", args[0], writeOutput(args[1:], 0o666, func(f *os.File) error {
			progress, finish := newProgress(value.Size(), !isTerminal(f))
			defer finish()
			_, err := transfer(forDisplay(f), value, value.Size(), progress)
			return err
		}))
	})
	return command
}

// newStat returns `rdram stat`. A --hold of zero holds nothing, so the option can always be passed.
func newStat() *cobra.Command {
	var hold time.Duration
	command := &cobra.Command{
		Use:   "stat KEY",
		Short: "Print a key's size, generation, meta and expiry",
		Args:  cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	asJSON := command.Flags().Bool("json", false, "print JSON")
	flagOf(command, &hold, parse.Duration, "hold", "duration", "", "keep the key from being evicted or expiring for this long, up to 1h")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = conn.action(func(ctx context.Context, store *client.Client, args []string) error {
		info, err := store.Stat(ctx, args[0], kvstore.Hold(hold))
		if err != nil {
			return about("stat", args[0], err)
		}
		if *asJSON {
			return printEntryJSON(os.Stdout, kvstore.Entry{Key: args[0], Info: info})
		}
		text := fmt.Sprintf("key         %s\nsize        %d (%s)\ngeneration  %s\n",
			quote(args[0]), info.Size, humanize.IBytes(uint64(info.Size)), info.Generation)
		if info.Meta != nil {
			text += "meta        " + quote(string(info.Meta)) + "\n"
		}
		if !info.Expires.IsZero() {
			text += fmt.Sprintf("expires     %s (in %v)\n", info.Expires.Format(time.RFC3339), max(time.Until(info.Expires), 0).Round(time.Second))
		}
		if info.Pinned {
			text += "pinned      yes\n"
		}
		return printf("%s", text)
	})
	return command
}

// newWait returns `rdram wait`. The zero generation stands for a key with no value, so the default waits until the key
// exists. --changed-from accepts empty text for the same reason: a script's loop can start with an unset variable.
func newWait() *cobra.Command {
	var seen kvstore.Generation
	command := &cobra.Command{
		Use:   "wait KEY",
		Short: "Wait until a key exists or changes, and print its generation",
		Long: "Wait until a key exists, and print its generation. With --changed-from, wait until its generation is\n" +
			"a different one. The exit code is 3 if the key was deleted or expired instead, and 1 at --timeout.",
		Example: "  rdram wait run7/done --timeout 1h\n  generation=$(rdram wait config --changed-from \"$generation\")",
		Args:    cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	flagOf(command, &seen, func(text string) (kvstore.Generation, error) {
		if strings.TrimSpace(text) == "" {
			return kvstore.Generation{}, nil
		}
		return parseGeneration(text)
	}, "changed-from", "hex", "", "the generation that you have seen, as this command or stat prints it; empty if the key had no value")
	asJSON := command.Flags().Bool("json", false, "print JSON, as stat does")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = conn.action(func(ctx context.Context, store *client.Client, args []string) error {
		info, err := store.Wait(ctx, args[0], seen)
		if err != nil {
			return about("wait for", args[0], err)
		}
		if *asJSON {
			return printEntryJSON(os.Stdout, kvstore.Entry{Key: args[0], Info: info})
		}
		return printf("%v\n", info.Generation)
	})
	return command
}

// newLs returns `rdram ls`. It prints each page as it arrives, so a listing of any length needs little memory.
func newLs() *cobra.Command {
	var q kvstore.Query
	command := &cobra.Command{
		Use:     "ls [PREFIX]",
		Short:   "List keys in order, one per line",
		Long:    "List keys in order, one per line. A key that is not plain text is printed as a quoted Go string.",
		Example: "  rdram ls run7/ --delimiter / --long",
		Args:    cobra.MaximumNArgs(1),
	}
	conn := connectionFlags(command)
	flags := command.Flags()
	flags.StringVarP(&q.Delimiter, "delimiter", "d", "", "group keys at this text, as / groups files into folders")
	flags.StringVar(&q.Start, "start", "", "begin at this key")
	flags.StringVar(&q.End, "end", "", "stop before this key")
	limit := flags.Uint("limit", 0, "print at most this many keys")
	long := flags.BoolP("long", "l", false, "print size and generation too")
	null := flags.BoolP("null", "0", false, "print keys as they are, each ended by a zero byte")
	asJSON := flags.Bool("json", false, "print one JSON object per line")
	command.MarkFlagsMutuallyExclusive("long", "null", "json")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = conn.action(func(ctx context.Context, store *client.Client, args []string) error {
		if len(args) == 1 {
			q.Prefix = args[0]
		}
		out := bufio.NewWriter(os.Stdout)
		raw := *null && !isTerminal(os.Stdout) // a terminal never gets a key unescaped
		var seen uint
		for e, err := range request.Entries(ctx, store, q) {
			seen++
			switch {
			case err != nil: // handled below
			case *limit > 0 && seen > *limit:
				return out.Flush()
			case *asJSON:
				err = printEntryJSON(out, e)
			case *long && e.IsPrefix:
				_, err = fmt.Fprintf(out, longRow, "-", "-", quote(e.Key))
			case *long:
				_, err = fmt.Fprintf(out, longRow, e.Info.Size, e.Info.Generation, quote(e.Key))
			case raw:
				_, err = out.WriteString(e.Key + "\x00")
			default:
				_, err = fmt.Fprintln(out, quote(e.Key))
			}
			if err != nil {
				return cmp.Or(err, out.Flush()) // the keys before the error are still printed
			}
		}
		return out.Flush()
	})
	return command
}

// longRow is a line of `rdram ls --long`: size, generation and key.
const longRow = "%13v  %-32v  %s\n"
