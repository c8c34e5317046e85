package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// progressDelay is how long a transfer runs before it gets a bar.
	progressDelay = 500 * time.Millisecond
	// copyBuffer is the most that a transfer moves in one piece.
	copyBuffer = 4 << 20
)

// lateWriter drops everything that is written before the time from. It hides the progress bar of a short transfer.
type lateWriter struct {
	io.Writer
	from time.Time
}

func (w lateWriter) Write(p []byte) (int, error) {
	if time.Now().Before(w.from) {
		return len(p), nil
	}
	return w.Writer.Write(p)
}

// progressWriter advances a bar and ignores its errors, which must not fail the transfer. The bar returns an error if
// a file grows past the expected total.
type progressWriter struct{ bar *progressbar.ProgressBar }

func (w progressWriter) Write(p []byte) (int, error) {
	_ = w.bar.Add(len(p))
	return len(p), nil
}

// newProgress returns a writer that advances a progress bar by the bytes written to it, and a function that removes
// the bar. total is the expected number of bytes, or -1 if that is unknown. There is a bar only if it is wanted and
// standard error is a terminal. The writer is safe for concurrent use.
func newProgress(total int64, wanted bool) (progress io.Writer, finish func()) {
	if !wanted || total == 0 || !isTerminal(os.Stderr) {
		return io.Discard, func() {}
	}
	bar := progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(lateWriter{os.Stderr, time.Now().Add(progressDelay)}),
		progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
		progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionFullWidth(), progressbar.OptionClearOnFinish())
	return progressWriter{bar}, func() { _ = bar.Finish() }
}

// transfer copies all of from, and counts the bytes in progress. size only chooses the size of the buffer: it is the
// expected length, or -1 if that is unknown.
func transfer(to io.Writer, from io.Reader, size int64, progress io.Writer) (int64, error) {
	buffer := int64(copyBuffer)
	if size >= 0 {
		buffer = min(buffer, max(size, 32<<10))
	}
	// The wrappers hide ReadFrom and WriteTo, which would copy in small pieces.
	return io.CopyBuffer(io.MultiWriter(to, progress), struct{ io.Reader }{from}, make([]byte, buffer))
}

// isStandardStream reports whether an optional FILE argument means standard input or output. file has that argument,
// or is empty.
func isStandardStream(file []string) bool { return len(file) == 0 || file[0] == "-" }

// openInput opens an optional FILE argument for reading.
func openInput(file []string) (*os.File, error) {
	if isStandardStream(file) {
		return os.Stdin, nil
	}
	return os.Open(file[0])
}

// writeOutput calls write for an optional FILE argument: with standard output, or through replaceFile.
func writeOutput(file []string, newMode os.FileMode, write func(*os.File) error) error {
	if isStandardStream(file) {
		return write(os.Stdout)
	}
	return replaceFile(file[0], newMode, write)
}

// replaceFile has write fill a temporary file, and renames that to path only if write succeeds. A file that is
// replaced keeps its mode, and a new one gets newMode less the umask. If path is a symbolic link, its target is
// replaced. A device or a pipe cannot be replaced, so it is written directly.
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
	err = errors.Join(err, write(f), f.Close())
	if err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}

// put stores the rest of input under key, and returns the value's size and generation. For a large regular file it
// reserves the whole size first, so that a file that cannot fit fails before any byte is sent. Anything else is
// streamed.
func put(ctx context.Context, store *client.Client, key string, input *os.File, progress io.Writer, opts ...kvstore.WriteOption) (info kvstore.Info, err error) {
	size := remainingSize(input)
	if size < copyBuffer {
		w, err := store.NewWriter(ctx, key, opts...)
		if err != nil {
			return info, err
		}
		defer w.Abort()
		info.Size, err = transfer(w, interruptibleReader{ctx, input}, size, progress)
		if err == nil {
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
	}
	if err == nil {
		info.Generation, err = reservation.Commit(ctx)
	}
	return info, err
}

// remainingSize returns the bytes between the offset of a regular file and its end, or -1 for any other kind of file.
func remainingSize(f *os.File) int64 {
	stat, statErr := f.Stat()
	offset, seekErr := f.Seek(0, io.SeekCurrent)
	if statErr != nil || seekErr != nil || !stat.Mode().IsRegular() {
		return -1
	}
	return stat.Size() - offset
}

// reservationWriter adapts a reservation to io.WriterAt.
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

// interruptibleReader lets Ctrl-C and --timeout end a read that is blocked on a pipe or a terminal. The abandoned read
// goes on until the process ends and may still fill the buffer, so the caller must not reuse that after an error.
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
