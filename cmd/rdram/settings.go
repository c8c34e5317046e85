package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/cli/settings"
)

// sharedFlag is the annotation of a flag whose setting also has a short name.
//
// A setting is a flag's value in the environment or the config file. Its full name is the command and the flag, such
// as bench.workers, or RDRAM_BENCH_WORKERS as a variable. The flags of serve and the connection flags also answer to
// the flag's name alone. Other flags do not, so that an RDRAM_MODE that was meant for a node cannot change a policy.
const sharedFlag = "shared"

// markShared gives a short name to every flag that is in the set so far.
func markShared(flags *pflag.FlagSet) {
	flags.VisitAll(func(flag *pflag.Flag) { _ = flags.SetAnnotation(flag.Name, sharedFlag, nil) })
}

// namesOf returns the names of a flag's setting in order of precedence: the full name, and then any short one.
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

// allNames returns the names of all settings of command and its subcommands. A short name occurs once for each command
// that has it.
func allNames(command *cobra.Command) (names []string) {
	command.Flags().VisitAll(func(flag *pflag.Flag) { names = append(names, namesOf(command, flag)...) })
	for _, child := range command.Commands() {
		names = append(names, allNames(child)...)
	}
	return names
}

// variableOf returns the environment variable of a setting.
func variableOf(name string) string {
	return "RDRAM_" + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(name))
}

// applySettings sets the flags that the command line left out: from the environment, or else from the config file.
func applySettings(command *cobra.Command) (err error) {
	// The settings of all commands are known, so that one config file can serve them all and a misspelt key is still found.
	known := slices.Compact(slices.Sorted(slices.Values(allNames(command.Root()))))
	warnOfMisspeltVariables(known)
	var file map[string]settings.Value
	if path, _ := command.Flags().GetString("config"); path != "" {
		file, err = settings.Read(path, known)
		if err != nil {
			return err
		}
	}
	environment := map[string]settings.Value{}
	for _, name := range known {
		if text := strings.TrimSpace(os.Getenv(variableOf(name))); text != "" && !isForClients(command, name, file) {
			environment[name] = settings.Value{Items: []string{text}, Source: variableOf(name)}
		}
	}
	// Setting a flag marks it as changed, so the first source that has it wins.
	for _, source := range []map[string]settings.Value{environment, file} {
		command.Flags().VisitAll(func(flag *pflag.Flag) {
			for _, name := range namesOf(command, flag) {
				if value, found := source[name]; found && !flag.Changed && !isOverridden(command.Flags(), flag.Name) {
					err = errors.Join(err, setFlag(flag, value))
				}
			}
		})
	}
	return err
}

// isForClients reports whether `rdram serve` must ignore a short-named variable, because the user may have exported it
// for clients. RDRAM_TRANSPORT=shm would cut the node off from other hosts. RDRAM_TLS_CA may be the CA of another
// cluster, so a node that has a folder of secrets uses the CA in there.
func isForClients(command *cobra.Command, name string, file map[string]settings.Value) bool {
	hasSecrets := command.Flags().Changed("secrets") || file["secrets"].Items != nil || file["serve.secrets"].Items != nil
	return command.Name() == "serve" && (name == "transport" || name == "tls-ca" && hasSecrets)
}

// isOverridden reports whether a flag must keep its default, because the same thing was already given in another form:
// the token itself instead of its file, or one of --addr and --addr-file instead of the other.
func isOverridden(flags *pflag.FlagSet, name string) bool {
	return name == "token-file" && os.Getenv("RDRAM_TOKEN") != "" ||
		name == "addr" && flags.Changed("addr-file") || name == "addr-file" && flags.Changed("addr")
}

// setFlag sets a flag from a setting. A boolean may also be spelled yes, no, on or off, which pflag would refuse.
func setFlag(flag *pflag.Flag, value settings.Value) error {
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

// warnOfMisspeltVariables warns of each RDRAM_ variable that is close to a known one. An unknown variable is never an
// error, because other programs set such names too, as Kubernetes does for a service named rdram.
func warnOfMisspeltVariables(names []string) {
	known := []string{"RDRAM_CONFIG", "RDRAM_TOKEN", "RDRAM_TOKENS", "RDRAM_CLUSTER_KEY"}
	for _, name := range names {
		known = append(known, variableOf(name))
	}
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "RDRAM_") && !slices.Contains(known, name) {
			if closest := settings.Suggest(name, known); closest != "" {
				fmt.Fprintf(os.Stderr, "rdram: %s has no effect; did you mean %s?\n", quote(name), closest)
			}
		}
	}
}
