package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/backup"
)

func describe(t backup.Totals) string {
	text := fmt.Sprintf("%s keys, %s", humanize.Comma(t.Keys), humanize.IBytes(uint64(t.Bytes)))
	if t.Existing > 0 {
		text += fmt.Sprintf("; %s existed, and were kept", humanize.Comma(t.Existing))
	}
	if t.Expired > 0 {
		text += fmt.Sprintf("; %s had expired", humanize.Comma(t.Expired))
	}
	return text
}

func newBackup() *cobra.Command {
	var allowLoss bool
	command := &cobra.Command{
		Use:   "backup PREFIX [FILE]",
		Short: "Write the keys with a prefix to a file, or to standard output",
		Long: "Write the keys with a prefix, with their meta, expiries and pins, to a file or to standard output.\n" +
			"A file is replaced only once the backup is whole. It is no snapshot: each value is that of one\n" +
			"write, but keys that change meanwhile may be of different moments. Every key starts with ''.\n" +
			"PREFIX may be rdram://HOST:PORT/PATH, which names a folder. If no key matches, nothing is written.",
		Example: "  rdram backup run7/ run7.rdram\n  rdram backup '' | zstd >all.rdram.zst",
		Args:    cobra.RangeArgs(1, 2),
	}
	conn := connectionFlags(command)
	command.Flags().BoolVar(&allowLoss, "allow-loss", false, "back up a Zarr array although its keys are evicted")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		toOutput := len(args) == 1 || args[1] == "-"
		if toOutput && isTerminal(os.Stdout) {
			return usageError{errors.New("a backup is not for a terminal; name a file after the prefix, or use a pipe")}
		}
		prefix := conn.prefixOf(args[0])
		return conn.with(ctx, func(ctx context.Context, store *client.Client) (err error) {
			var totals backup.Totals
			write := func(f *os.File) (err error) {
				progress, finish := newProgress(-1, true)
				defer finish()
				if totals, err = backup.Save(ctx, store, prefix, io.MultiWriter(f, progress), allowLoss); err == nil && remainingSize(f) >= 0 {
					err = f.Sync()
				}
				return err
			}
			if toOutput {
				err = write(os.Stdout)
			} else {
				err = replaceFile(args[1], 0o600, write)
			}
			if err == nil {
				fmt.Fprintln(os.Stderr, "backed up", describe(totals))
			}
			return about("back up", prefix, err)
		})
	})
	return command
}

func newRestore() *cobra.Command {
	var options backup.Options
	var check bool
	command := &cobra.Command{
		Use:   "restore [FILE]",
		Short: "Store the keys of a backup, from a file or standard input",
		Long: "Store the keys of a backup, in place of the values that they have, and flush them. Other keys stay.\n" +
			"A file is checked whole before anything is stored. From a pipe, the keys before any damage are stored.\n" +
			"A Zarr array is refused if chunks of another would show through it; from a pipe, only at the end.",
		Example: "  rdram restore run7.rdram\n  rdram backup run7/ | rdram restore --addr other --prefix old/run7/",
		Args:    cobra.MaximumNArgs(1),
	}
	conn := connectionFlags(command)
	flagOf(command, &options.Prefix, func(text string) (*string, error) { return &text, nil }, "prefix", "text", "", "put this, or the folder of this URL, in place of the prefix that was backed up")
	command.Flags().BoolVar(&options.IfAbsent, "if-absent", false, "only the keys that have no value")
	command.Flags().BoolVar(&check, "check", false, "only check the backup; this needs no node")
	command.RunE = action(func(ctx context.Context, args []string) (err error) {
		input := os.Stdin
		if len(args) == 1 && args[0] != "-" {
			if input, err = os.Open(args[0]); err != nil {
				return err
			}
			defer input.Close()
		} else if isTerminal(input) {
			return usageError{errors.New("name a backup's file, or pipe one in")}
		}
		if options.Prefix != nil {
			options.Prefix = new(conn.prefixOf(*options.Prefix))
		}
		if check {
			totals, err := verify(ctx, input, backup.Verify)
			if err == nil {
				fmt.Fprintln(os.Stderr, "the backup is whole:", describe(totals))
			}
			return err
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error { return restore(ctx, store, input, options) })
	})
	return command
}

func verify(ctx context.Context, input *os.File, read func(io.Reader) (backup.Totals, error)) (backup.Totals, error) {
	progress, finish := newProgress(remainingSize(input), true)
	defer finish()
	return read(io.TeeReader(interruptibleReader{ctx, input}, progress))
}

func restore(ctx context.Context, store *client.Client, input *os.File, options backup.Options) error {
	if size := remainingSize(input); size >= 0 {
		start, _ := input.Seek(0, io.SeekCurrent) // remainingSize has done so too
		rehearse := func(r io.Reader) (backup.Totals, error) { return backup.Rehearse(ctx, store, r, options) }
		if _, err := verify(ctx, input, rehearse); err != nil {
			return fmt.Errorf("nothing was restored: %w", err)
		} else if _, err := input.Seek(start, io.SeekStart); err != nil {
			return err
		}
	}
	progress, finish := newProgress(remainingSize(input), true)
	totals, err := backup.Restore(ctx, store, io.TeeReader(interruptibleReader{ctx, input}, progress), options)
	if finish(); err != nil {
		return fmt.Errorf("after restoring %s: %w", describe(totals), err)
	}
	fmt.Fprintln(os.Stderr, "restored", describe(totals))
	return nil
}
