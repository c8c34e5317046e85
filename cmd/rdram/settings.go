package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/cli/settings"
)

// A flag's setting is named by its command and itself, as bench.workers. Those of serve and of connections also
// go by their own names alone. Others do not, so that no RDRAM_MODE meant for a node can change a policy.
const sharedFlag = "shared"

func share(flags *pflag.FlagSet) {
	flags.VisitAll(func(flag *pflag.Flag) { _ = flags.SetAnnotation(flag.Name, sharedFlag, nil) })
}

// namesOf returns a flag's settings, the one that prevails first.
func namesOf(command *cobra.Command, flag *pflag.Flag) []string {
	if flag.Name == "help" || flag.Name == "config" || !command.HasParent() {
		return nil
	}
	names := []string{strings.Join(append(strings.Fields(command.CommandPath())[1:], flag.Name), ".")}
	if _, shared := flag.Annotations[sharedFlag]; shared {
		names = append(names, flag.Name)
	}
	return names
}

func allNames(command *cobra.Command, names map[string]bool) map[string]bool {
	command.Flags().VisitAll(func(flag *pflag.Flag) {
		for _, name := range namesOf(command, flag) {
			names[name] = true
		}
	})
	for _, child := range command.Commands() {
		allNames(child, names)
	}
	return names
}

func variableOf(name string) string {
	return "RDRAM_" + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(name))
}

// applySettings gives the flags that the command line lacks their values from the environment, or else from the config file.
func applySettings(command *cobra.Command) (err error) {
	known := slices.Sorted(maps.Keys(allNames(command.Root(), map[string]bool{})))
	warnOfMisspeltVariables(known)
	var file map[string]settings.Value
	if path, _ := command.Flags().GetString("config"); path != "" {
		if file, err = settings.Read(path, known); err != nil {
			return err
		}
	}
	for _, find := range []func(name string) (settings.Value, bool){
		func(name string) (settings.Value, bool) {
			text := strings.TrimSpace(os.Getenv(variableOf(name)))
			return settings.Value{Items: []string{text}, Source: variableOf(name)}, text != "" && !isForClients(command, name, file)
		},
		func(name string) (value settings.Value, found bool) {
			value, found = file[name]
			return value, found
		},
	} {
		command.Flags().VisitAll(func(flag *pflag.Flag) {
			for _, name := range namesOf(command, flag) {
				if value, found := find(name); found && !flag.Changed && !overruled(command.Flags(), flag.Name) {
					err = errors.Join(err, set(flag, value))
				}
			}
		})
	}
	return err
}

// isForClients reports whether a node must pass over a variable that its user may have set for clients. A transport of shm would cut it off
// from other hosts, and the CA may be another cluster's.
func isForClients(command *cobra.Command, name string, file map[string]settings.Value) bool {
	hasSecrets := command.Flags().Changed("secrets") || file["secrets"].Items != nil || file["serve.secrets"].Items != nil
	return command.Name() == "serve" && (name == "transport" || name == "tls-ca" && hasSecrets)
}

// overruled reports whether a flag must keep its default, because a source that prevails has said the same thing another way.
func overruled(flags *pflag.FlagSet, name string) bool {
	return name == "token-file" && os.Getenv("RDRAM_TOKEN") != "" || name == "addr" && flags.Changed("addr-file") || name == "addr-file" && flags.Changed("addr")
}

func set(flag *pflag.Flag, value settings.Value) error {
	items := value.Items
	if flag.Value.Type() != repeatedKind && len(items) > 0 {
		items = []string{strings.Join(items, ",")}
	}
	for _, text := range items {
		if on, err := parse.Switch(text); flag.Value.Type() == "bool" && err == nil {
			text = fmt.Sprint(on)
		}
		if err := flag.Value.Set(text); err != nil {
			return fmt.Errorf("%s: %w", value.Source, err)
		}
		flag.Changed = true
	}
	return nil
}

// warnOfMisspeltVariables does no more, since other programs set such names too, as Kubernetes does for a service.
func warnOfMisspeltVariables(names []string) {
	known := []string{"RDRAM_CONFIG", "RDRAM_TOKEN", "RDRAM_TOKENS", "RDRAM_CLUSTER_KEY"}
	for _, name := range names {
		known = append(known, variableOf(name))
	}
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "RDRAM_") && !slices.Contains(known, name) {
			if meant := settings.Suggest(name, known); meant != "" {
				fmt.Fprintf(os.Stderr, "rdram: %s has no effect; did you mean %s?\n", quote(name), meant)
			}
		}
	}
}

// withoutSettings returns the environment for a child that must not join, or write into, the user's own cluster.
func withoutSettings() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "RDRAM_") })
}
