package main

import (
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
)

const (
	// progressDelay is how long a transfer runs before it gets a bar.
	progressDelay = 500 * time.Millisecond
	copyBuffer    = 4 << 20
)

// lateWriter drops what is written before a moment.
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

// progressWriter keeps a bar's complaints from failing the transfer.
type progressWriter struct{ bar *progressbar.ProgressBar }

func (w progressWriter) Write(p []byte) (int, error) {
	_ = w.bar.Add(len(p))
	return len(p), nil
}

// newProgress returns a writer, safe for concurrent use, that counts towards total
// bytes, or an unknown number if that is -1.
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

// transfer copies all of from, which has about size bytes, or an unknown number if that is -1.
func transfer(to io.Writer, from io.Reader, size int64, progress io.Writer) (int64, error) {
	buffer := int64(copyBuffer)
	if size >= 0 {
		buffer = min(buffer, max(size, 32<<10))
	}
	// The wrappers hide ReadFrom and WriteTo, which would copy in small pieces.
	return io.CopyBuffer(io.MultiWriter(to, progress), struct{ io.Reader }{from}, make([]byte, buffer))
}
