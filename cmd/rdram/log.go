package main

import (
	"errors"
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/cobra"
)

// logFlags adds --log-level and --log-format. It returns a function that makes the logger, to call once the flags are
// parsed.
func logFlags(command *cobra.Command) func() *slog.Logger {
	var level slog.Level
	var asJSON bool
	flagOf(command, &level, func(text string) (l slog.Level, _ error) {
		text = strings.Replace(strings.ToLower(strings.TrimSpace(text)), "warning", "warn", 1)
		if err := l.UnmarshalText([]byte(text)); err != nil {
			return l, errors.New("it is not debug, info, warn or error")
		}
		return l, nil
	}, "log-level", "level", "info", "the lowest level to log: debug, info, warn or error", "debug", "info", "warn", "error")
	flagOf(command, &asJSON, func(text string) (bool, error) {
		text = strings.ToLower(strings.TrimSpace(text))
		if text != "text" && text != "json" {
			return false, errors.New("it is neither text nor json")
		}
		return text == "json", nil
	}, "log-format", "format", "text", "text or json", "text", "json")
	return func() *slog.Logger {
		options := &slog.HandlerOptions{Level: level}
		if asJSON {
			return slog.New(slog.NewJSONHandler(jsonWriter{os.Stderr}, options))
		}
		return slog.New(slog.NewTextHandler(os.Stderr, options))
	}
}
