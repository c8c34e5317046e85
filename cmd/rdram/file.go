package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// This file handles the local side of a transfer: FILE arguments, standard streams and the replacement of files.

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
		// Name the user's file, and not the temporary one.
		return fmt.Errorf("write %s: %w", path, errors.Unwrap(err))
	}
	// After the rename there is nothing left to remove.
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

// remainingSize returns the bytes between the offset of a regular file and its end, or -1 for any other kind of file.
func remainingSize(f *os.File) int64 {
	stat, statErr := f.Stat()
	offset, seekErr := f.Seek(0, io.SeekCurrent)
	if statErr != nil || seekErr != nil || !stat.Mode().IsRegular() {
		return -1
	}
	return stat.Size() - offset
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
