package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

func newGet() *cobra.Command {
	var byteRange, condition kvstore.ReadOption
	var clamp bool
	command := &cobra.Command{
		Use:   "get KEY [FILE]",
		Short: "Write a key's value to a file, or to standard output",
		Long: "Write a key's value to a file, or to standard output. A file is replaced only once\n" +
			"the whole value has arrived. On a terminal, control characters are spelled out.",
		Example: "  rdram get run7/weights weights.bin\n  rdram get run7/weights --range 0:1KiB | xxd",
		Args:    cobra.RangeArgs(1, 2),
	}
	conn := connectionFlags(command)
	flagOf(command, &byteRange, parse.Range, "range", "START:END", "", "bytes to read; END is exclusive, either may be left out, and -N: is the last N")
	command.Flags().BoolVar(&clamp, "clamp", false, "cut a range that runs past the value, instead of failing")
	generationFlag(command, &condition, kvstore.IfMatch)
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		opts := []kvstore.ReadOption{byteRange, condition}
		if clamp {
			opts = append(opts, kvstore.Clamp())
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			value, _, err := store.NewReader(ctx, args[0], opts...)
			if err != nil {
				return about("get", args[0], err)
			}
			defer value.Close()
			write := func(f *os.File) error {
				progress, finish := newProgress(value.Size(), !isTerminal(f))
				defer finish()
				_, err := transfer(forDisplay(f), value, value.Size(), progress)
				return err
			}
			if len(args) == 1 || args[1] == "-" {
				return about("get", args[0], write(os.Stdout))
			}
			return about("get", args[0], replaceFile(args[1], 0o666, write))
		})
	})
	return command
}

// replaceFile leaves the old file as it was unless write succeeds. A file that is replaced
// keeps its mode, and a new one is created with newMode, less the umask.
func replaceFile(path string, newMode os.FileMode, write func(*os.File) error) error {
	old, err := os.Stat(path)
	if err == nil && !old.Mode().IsRegular() {
		f, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return errors.Join(write(f), f.Close())
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	f, err := os.OpenFile(filepath.Join(filepath.Dir(path), ".rdram-"+rand.Text()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, newMode)
	if err != nil {
		return fmt.Errorf("write %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(f.Name())
	if old != nil {
		err = f.Chmod(old.Mode())
	}
	if err = errors.Join(err, write(f), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}

func newStat() *cobra.Command {
	var asJSON bool
	var hold time.Duration
	command := &cobra.Command{
		Use:   "stat KEY",
		Short: "Print a key's size, generation, meta and expiry",
		Args:  cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	flagOf(command, &hold, parse.Duration, "hold", "duration", "", "keep the key from being evicted or expiring for so long, up to 1h")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			info, err := store.Stat(ctx, args[0], kvstore.Hold(hold))
			if err != nil {
				return about("stat", args[0], err)
			}
			if asJSON {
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
			_, err = fmt.Print(text)
			return err
		})
	})
	return command
}
