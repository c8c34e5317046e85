package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

func newPut() *cobra.Command {
	var condition, ttl, pinned kvstore.WriteOption
	var meta string
	var ifAbsent, pin, asJSON bool
	command := &cobra.Command{
		Use:     "put KEY [FILE]",
		Short:   "Store a file, or standard input, under a key",
		Example: "  rdram put run7/weights weights.bin\n  echo mine | rdram put lock --if-absent",
		Args:    cobra.RangeArgs(1, 2),
	}
	conn := connectionFlags(command)
	generationFlag(command, &condition, kvstore.IfGeneration)
	command.Flags().BoolVar(&ifAbsent, "if-absent", false, "only if the key has no value")
	command.Flags().StringVar(&meta, "meta", "", "up to 1 KiB to keep beside the value")
	flagOf(command, &ttl, parseTTL, "ttl", "duration", "", "expire after so long, such as 90s or 7d; or never (default: as the key's policy says)")
	command.Flags().BoolVar(&pin, "pin", false, "never evict the value")
	command.Flags().BoolVar(&asJSON, "json", false, "print the size and generation")
	command.MarkFlagsMutuallyExclusive("if-absent", "if-generation")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		if ifAbsent {
			condition = kvstore.IfAbsent()
		}
		if pin {
			pinned = kvstore.Pinned()
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) (err error) {
			input := os.Stdin
			if len(args) == 2 && args[1] != "-" {
				if input, err = os.Open(args[1]); err != nil {
					return err
				}
				defer input.Close()
			}
			progress, finish := newProgress(remainingSize(input), !isTerminal(input))
			info, err := put(ctx, store, args[0], input, progress, condition, ttl, pinned, kvstore.Meta([]byte(meta)))
			finish()
			if err != nil || !asJSON {
				return about("put", args[0], err)
			}
			info.Meta, info.Pinned = []byte(meta), pin
			return printEntryJSON(os.Stdout, kvstore.Entry{Key: args[0], Info: info})
		})
	})
	return command
}

func parseTTL(text string) (kvstore.WriteOption, error) {
	ttl, err := parse.Duration(text)
	if err != nil && isNone(text) {
		ttl, err = kvstore.Forever, nil
	} else if err == nil && ttl == 0 {
		err = errors.New("it must be above 0, or never")
	}
	return kvstore.TTL(ttl), err
}

// put reserves room for a large file at once, so that one that cannot fit fails early.
func put(ctx context.Context, store *client.Client, key string, input *os.File, progress io.Writer, opts ...kvstore.WriteOption) (info kvstore.Info, err error) {
	size := remainingSize(input)
	if size < copyBuffer {
		w, err := store.NewWriter(ctx, key, opts...)
		if err != nil {
			return info, err
		}
		defer w.Abort()
		if info.Size, err = transfer(w, interruptibleReader{ctx, input}, size, progress); err == nil {
			info.Generation, err = w.Commit()
		}
		return info, err
	}
	reservation, err := store.Reserve(ctx, key, size, opts...)
	if err != nil {
		return info, err
	}
	defer reservation.Abort()
	info.Size, err = transfer(io.NewOffsetWriter(reservationWriter{ctx, reservation}, 0), input, size, progress)
	if err == nil && info.Size != size || errors.Is(err, kvstore.ErrOutOfRange) {
		return info, fmt.Errorf("%s changed size while it was read", input.Name())
	} else if err == nil {
		info.Generation, err = reservation.Commit(ctx)
	}
	return info, err
}

// remainingSize returns the bytes left in a regular file, or -1.
func remainingSize(f *os.File) int64 {
	stat, statErr := f.Stat()
	offset, seekErr := f.Seek(0, io.SeekCurrent)
	if statErr != nil || seekErr != nil || !stat.Mode().IsRegular() {
		return -1
	}
	return stat.Size() - offset
}

type reservationWriter struct {
	ctx         context.Context
	reservation *client.Reservation
}

func (w reservationWriter) WriteAt(p []byte, offset int64) (int, error) {
	if err := w.reservation.Fill(w.ctx, p, offset); err != nil {
		return 0, err
	}
	return len(p), nil
}

// interruptibleReader lets Ctrl-C and --timeout end a wait for a pipe or a
// terminal. The read that it abandons ends with the process.
type interruptibleReader struct {
	ctx    context.Context
	source io.Reader
}

func (r interruptibleReader) Read(p []byte) (int, error) {
	var n int
	done := make(chan error, 1)
	go func() {
		var err error
		n, err = r.source.Read(p)
		done <- err
	}()
	select {
	case err := <-done:
		return n, err
	case <-r.ctx.Done():
		return 0, r.ctx.Err()
	}
}
