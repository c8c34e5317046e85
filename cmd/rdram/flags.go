package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/parse"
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
func flagOf[T any](command *cobra.Command, value *T, parse func(string) (T, error), name, kind, initial, usage string) {
	flag := &parsedFlag{kind: kind, set: func(text string) (err error) {
		*value, err = parse(text)
		return err
	}}
	if initial != "" {
		_ = flag.Set(initial)
	}
	command.Flags().Var(flag, name, usage)
	completeWith(command, name)
}

func completeWith(command *cobra.Command, flag string, choices ...string) {
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

// generationFlag adds --if-generation, which sets option.
func generationFlag[T any](command *cobra.Command, option *T, condition func(kvstore.Generation) T) {
	flagOf(command, option, func(text string) (T, error) {
		var g kvstore.Generation
		err := g.UnmarshalText([]byte(strings.TrimSpace(text)))
		return condition(g), err
	}, "if-generation", "hex", "", "only if the key has this generation, as stat prints it")
}

// devicesFlag adds --devices, which may be repeated.
func devicesFlag(command *cobra.Command, devices *[]string) {
	flagOf(command, devices, func(text string) ([]string, error) { return append(*devices, parse.List(text)...), nil },
		"devices", "list", "", "RDMA devices, such as mlx5_0,mlx5_1:1, or none (default: all active ones)")
}
