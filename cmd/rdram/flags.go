package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// parsedFlag is a flag whose text a function reads.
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

// flagOf adds a flag that parse reads into value. Its default, unless empty, must be valid.
func flagOf[T any](command *cobra.Command, value *T, parse func(string) (T, error), name, kind, initial, usage string, choices ...string) {
	flag := &parsedFlag{kind: kind, set: func(text string) (err error) {
		*value, err = parse(text)
		return err
	}}
	if initial != "" {
		_ = flag.Set(initial)
	}
	if command.Flags().Var(flag, name, usage); kind != "file" && kind != "folder" {
		completeWith(command, name, choices...)
	}
}

func completeWith(command *cobra.Command, flag string, choices ...string) {
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

// repeatedKind is that of a flag whose values may have commas, and so come one at a time.
const repeatedKind = "prefix"

// nonEmpty keeps an empty text, as from a variable that is not set, from passing for the default.
func nonEmpty(text string) (string, error) {
	if strings.TrimSpace(text) == "" {
		return "", errors.New("it is empty")
	}
	return text, nil
}

func pathFlag(command *cobra.Command, path *string, name, kind, usage string) {
	flagOf(command, path, func(text string) (string, error) { return nonEmpty(parse.ExpandHome(text)) }, name, kind, "", usage)
}

// listFlag adds a flag that may be repeated.
func listFlag(command *cobra.Command, list *[]string, name, usage string) {
	flagOf(command, list, func(text string) ([]string, error) { return append(*list, parse.List(text)...), nil }, name, "list", "", usage)
}

func parseGeneration(text string) (g kvstore.Generation, err error) {
	err = g.UnmarshalText([]byte(strings.TrimSpace(text)))
	return g, err
}

// generationFlag adds --if-generation, which sets option.
func generationFlag[T any](command *cobra.Command, option *T, condition func(kvstore.Generation) T) {
	flagOf(command, option, func(text string) (T, error) {
		g, err := parseGeneration(text)
		return condition(g), err
	}, "if-generation", "hex", "", "only if the key has this generation, as stat prints it")
}

func ucxFlags(command *cobra.Command, devices, transports *[]string, workers *int) {
	listFlag(command, devices, "devices", "RDMA devices, such as mlx5_0,mlx5_1:1, or none (default: all active ones)")
	listFlag(command, transports, "ucx-transports", "UCX's transports to try, in order, such as rc_mlx5,rc_verbs,tcp (default: UCX chooses)")
	flagOf(command, workers, positiveCount, "ucx-workers", "count", "1", "UCX workers for each node that is called")
}
