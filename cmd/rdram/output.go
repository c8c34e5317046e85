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

	"golang.org/x/term"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

var quote = parse.Quote

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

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

// forDisplay returns a writer to f that spells out control characters if f is a terminal.
func forDisplay(f *os.File) io.Writer {
	if isTerminal(f) {
		return escapingWriter{f}
	}
	return f
}

type escapingWriter struct{ io.Writer }

func (w escapingWriter) Write(p []byte) (int, error) {
	_, err := io.WriteString(w.Writer, escapeControls(string(p)))
	return len(p), err
}

// printJSON writes one line.
func printJSON(w io.Writer, value any) error {
	line, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return printJSONLine(w, string(line))
}

// printJSONLine escapes the control characters that encoders leave as they are.
func printJSONLine(w io.Writer, line string) error {
	var b strings.Builder
	for _, r := range line {
		if strconv.IsPrint(r) || r > 0xffff {
			b.WriteRune(r)
		} else {
			fmt.Fprintf(&b, `\u%04x`, r)
		}
	}
	_, err := fmt.Fprintln(w, b.String())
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
	Expires    time.Time          `json:"expires,omitzero"`
	Pinned     bool               `json:"pinned,omitempty"`
}

func printEntryJSON(w io.Writer, e kvstore.Entry) error {
	out := entryJSON{
		Key: e.Key, IsPrefix: e.IsPrefix, Size: e.Info.Size, Generation: e.Info.Generation, Meta: e.Info.Meta,
		Expires: e.Info.Expires.UTC(), Pinned: e.Info.Pinned,
	}
	if !utf8.ValidString(e.Key) {
		out.KeyBytes = []byte(e.Key)
	}
	return printJSON(w, out)
}
