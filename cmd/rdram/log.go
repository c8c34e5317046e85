package main

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/cobra"
)

// logFlags returns what makes the logger, once the flags are read.
func logFlags(command *cobra.Command) func() *slog.Logger {
	var level slog.Level
	var asJSON bool
	flagOf(command, &level, func(text string) (l slog.Level, _ error) {
		if l.UnmarshalText([]byte(strings.Replace(strings.ToLower(strings.TrimSpace(text)), "warning", "warn", 1))) != nil {
			return l, errors.New("it is not debug, info, warn or error")
		}
		return l, nil
	}, "log-level", "level", "info", "the least that is logged: debug, info, warn or error", "debug", "info", "warn", "error")
	flagOf(command, &asJSON, func(text string) (bool, error) {
		if text = strings.ToLower(strings.TrimSpace(text)); text != "text" && text != "json" {
			return false, errors.New("it is neither text nor json")
		}
		return text == "json", nil
	}, "log-format", "format", "text", "text or json", "text", "json")
	return func() *slog.Logger {
		options := &slog.HandlerOptions{Level: level}
		if asJSON {
			return slog.New(slog.NewJSONHandler(jsonLines{os.Stderr}, options))
		}
		return slog.New(slog.NewTextHandler(os.Stderr, options))
	}
}

// jsonLines is given a whole line at a time.
type jsonLines struct{ io.Writer }

func (w jsonLines) Write(line []byte) (int, error) {
	return len(line), printJSONLine(w.Writer, strings.TrimSuffix(string(line), "\n"))
}
