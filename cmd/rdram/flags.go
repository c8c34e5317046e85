package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// parsedFlag is a pflag.Value that hands its text to a function. kind is the type that --help shows.
type parsedFlag struct {
	text, kind string
	set        func(string) error
}

func (f *parsedFlag) String() string { return f.text }
func (f *parsedFlag) Type() string   { return f.kind }

func (f *parsedFlag) Set(text string) error {
	f.text = text
	return f.set(text)
}

// flagOf adds a flag whose text parse reads into value.
//
// kind is the type that --help shows. The shell completes paths for the kinds "file" and "folder", and choices for any
// other. initial is the default as a user would type it, and must be valid. If it is empty, value keeps its zero value
// until the flag is set.
func flagOf[T any](command *cobra.Command, value *T, parse func(string) (T, error), name, kind, initial, usage string, choices ...string) {
	flag := &parsedFlag{kind: kind, set: func(text string) (err error) {
		*value, err = parse(text)
		return err
	}}
	if initial != "" {
		_ = flag.Set(initial)
	}
	command.Flags().Var(flag, name, usage)
	if kind != "file" && kind != "folder" {
		completeWith(command, name, choices...)
	}
}

// completeWith makes the shell offer choices for a flag, instead of file names.
func completeWith(command *cobra.Command, flag string, choices ...string) {
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

// repeatedKind is the kind of a flag whose values may contain commas. A list in the config file sets such a flag once
// for each item, and any other flag once, with the items joined by commas.
const repeatedKind = "prefix"

// pathFlag adds a flag for a path, in which a leading ~ is expanded. kind is "file" or "folder".
func pathFlag(command *cobra.Command, path *string, name, kind, usage string) {
	flagOf(command, path, func(text string) (string, error) { return nonEmpty(parse.ExpandHome(text)) }, name, kind, "", usage)
}

// appendFlag is flagOf for a list. Each use of the flag adds the items that parse returns.
func appendFlag(command *cobra.Command, list *[]string, parse func(string) ([]string, error), name, kind, usage string) {
	flagOf(command, list, func(text string) ([]string, error) {
		items, err := parse(text)
		return append(*list, items...), err
	}, name, kind, "", usage)
}

// listFlag adds a flag that takes a list of words. If it is repeated, the lists add up.
func listFlag(command *cobra.Command, list *[]string, name, usage string) {
	appendFlag(command, list, func(text string) ([]string, error) { return parse.List(text), nil }, name, "list", usage)
}

// generationFlag adds --if-generation, which sets option to condition of the given generation. Without the flag,
// option stays the zero option, which has no effect.
func generationFlag[T any](command *cobra.Command, option *T, condition func(kvstore.Generation) T) {
	flagOf(command, option, func(text string) (T, error) {
		g, err := parseGeneration(text)
		return condition(g), err
	}, "if-generation", "hex", "", "only if the key has this generation, as stat prints it")
}

// ucxFlags adds the flags for UCX that nodes and clients have in common.
func ucxFlags(command *cobra.Command, devices, transports *[]string, workers *int) {
	listFlag(command, devices, "devices", "RDMA devices, such as mlx5_0,mlx5_1:1, or none (default: all active ones)")
	listFlag(command, transports, "ucx-transports", "UCX transports to try, in order, such as rc_mlx5,rc_verbs,tcp (default: UCX chooses)")
	flagOf(command, workers, positiveCount, "ucx-workers", "count", "1", "UCX sessions with each node that this process connects to, and workers for them on each NIC")
}

// The functions below parse the values of flags.

// nonEmpty refuses blank text. Otherwise an unset shell variable, as in --prefix "$TEAM", would silently select the
// default.
func nonEmpty(text string) (string, error) {
	if strings.TrimSpace(text) == "" {
		return "", errors.New("it is empty")
	}
	return text, nil
}

// positiveCount refuses 0, which a configuration would take for the default.
func positiveCount(text string) (int, error) {
	count, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || count < 1 {
		return 0, errors.New("it must be a whole number above 0")
	}
	return count, nil
}

func positiveSize(text string) (int64, error) {
	size, err := parse.Size(text)
	if err == nil && size == 0 {
		return 0, errors.New("the size must be more than 0")
	}
	return size, err
}

// positiveRate reads a size, which may end in "/s".
func positiveRate(text string) (int64, error) { return positiveSize(strings.TrimSuffix(text, "/s")) }

// isNone reports whether text is one of the ways to say "no limit".
func isNone(text string) bool {
	return slices.Contains([]string{"none", "never", "off", "0"}, strings.ToLower(strings.TrimSpace(text)))
}

// orNone extends the parser of a limit to accept "none" and its synonyms, which give 0. The result is a pointer, so
// that a flag that was not given stays nil.
func orNone[T ~int64](read func(string) (T, error)) func(string) (*int64, error) {
	return func(text string) (*int64, error) {
		if isNone(text) {
			return new(int64), nil
		}
		value, err := read(text)
		return new(int64(value)), err
	}
}

// parseGeneration reads the 32 hexadecimal digits that stat and wait print.
func parseGeneration(text string) (g kvstore.Generation, err error) {
	err = g.UnmarshalText([]byte(strings.TrimSpace(text)))
	return g, err
}

// parseTTL reads a positive duration, or "never" and its synonyms. It refuses 0, which could mean either "at once" or
// "never".
func parseTTL(text string) (kvstore.WriteOption, error) {
	ttl, err := parse.Duration(text)
	if err != nil && isNone(text) {
		ttl, err = kvstore.Forever, nil
	} else if err == nil && ttl == 0 {
		err = errors.New("it must be above 0, or never")
	}
	return kvstore.TTL(ttl), err
}

// parseRange reads a byte range: START:END, START:, :END, or -COUNT: for the last COUNT bytes. END is exclusive, and
// each number is a [parse.Size].
func parseRange(text string) (kvstore.ReadOption, error) {
	bad := fmt.Errorf("%q is not a byte range such as 1MiB:, -16:, :4K or 0:1024", text)
	from, to, ok := strings.Cut(strings.ReplaceAll(text, " ", ""), ":")
	from, suffix := strings.CutPrefix(from, "-")
	if from == "" && !suffix {
		from = "0"
	}
	start, err := parse.Size(from)
	switch {
	case err != nil, suffix && to != "", !suffix && !ok:
		return kvstore.ReadOption{}, bad
	case suffix:
		return kvstore.Suffix(start), nil
	case to == "":
		return kvstore.From(start), nil
	}
	end, err := parse.Size(to)
	if err != nil {
		return kvstore.ReadOption{}, bad
	}
	if end < start {
		return kvstore.ReadOption{}, fmt.Errorf("byte range %q ends before it starts", text)
	}
	return kvstore.Range(start, end-start), nil
}
