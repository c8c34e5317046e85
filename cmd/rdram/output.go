package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/remotedram/remotedram/kvstore"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// quote returns text as it is if it prints as one plain line, and otherwise as a Go string.
func quote(text string) string {
	if text == "" || text[0] == '"' || !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

// escapeControls keeps lines and tabs, and spells out whatever else a terminal would act on.
func escapeControls(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, n := utf8.DecodeRuneInString(text)
		if r == '\n' || r == '\t' || strconv.IsPrint(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(text[:n])
		} else {
			b.WriteString(strings.Trim(strconv.Quote(text[:n]), `"`))
		}
		text = text[n:]
	}
	return b.String()
}

type escapingWriter struct{ io.Writer }

func (w escapingWriter) Write(p []byte) (int, error) {
	_, err := io.WriteString(w.Writer, escapeControls(string(p)))
	return len(p), err
}

// printJSON writes one line. The encoder leaves some control characters as they are.
func printJSON(w io.Writer, value any) error {
	line, err := json.Marshal(value)
	if err != nil {
		return err
	}
	var b strings.Builder
	for _, r := range string(line) {
		if strconv.IsPrint(r) || r > 0xffff {
			b.WriteRune(r)
		} else {
			fmt.Fprintf(&b, `\u%04x`, r)
		}
	}
	_, err = fmt.Fprintln(w, b.String())
	return err
}

// entryJSON is a key in the output of --json.
type entryJSON struct {
	Key string `json:"key"`
	// KeyBytes is there when the key is not UTF-8, which JSON cannot hold.
	KeyBytes   []byte             `json:"key_base64,omitempty"`
	IsPrefix   bool               `json:"is_prefix,omitempty"`
	Size       int64              `json:"size"`
	Generation kvstore.Generation `json:"generation,omitzero"`
	Meta       []byte             `json:"meta_base64,omitempty"`
}

func printEntryJSON(w io.Writer, e kvstore.Entry) error {
	out := entryJSON{Key: e.Key, IsPrefix: e.IsPrefix, Size: e.Info.Size, Generation: e.Info.Generation, Meta: e.Info.Meta}
	if !utf8.ValidString(e.Key) {
		out.KeyBytes = []byte(e.Key)
	}
	return printJSON(w, out)
}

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

// transfer copies total bytes, or an unknown number if that is -1.
func transfer(to io.Writer, from io.Reader, total int64, showProgress bool) (int64, error) {
	writers := []io.Writer{to}
	if showProgress && total != 0 && isTerminal(os.Stderr) {
		bar := progressbar.NewOptions64(total,
			progressbar.OptionSetWriter(lateWriter{os.Stderr, time.Now().Add(progressDelay)}),
			progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
			progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionFullWidth(), progressbar.OptionClearOnFinish())
		defer func() { _ = bar.Finish() }()
		writers = append(writers, progressWriter{bar})
	}
	// The wrappers hide ReadFrom and WriteTo, which would copy in small pieces.
	return io.CopyBuffer(io.MultiWriter(writers...), struct{ io.Reader }{from}, make([]byte, copyBuffer))
}
