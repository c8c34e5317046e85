// Package settings reads the config file of the rdram command.
//
// The file is YAML. Its keys are the names of flags, either at the top level or in a section named after a command:
//
//	memory: 64GiB
//	bench:
//	  workers: 8
//
// Values stay text, so that each flag parses them exactly as it parses the command line. An unknown or repeated key is
// an error. The package has no locks.
package settings

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"

	"github.com/remotedram/remotedram/internal/base/parse"
)

// Value is one setting as it was typed. Items has one element for a scalar, and any number for a list.
type Value struct {
	Items []string
	// Source says where the setting came from, for use in error messages.
	Source string
}

// Read returns a file's settings by name, such as memory or policy.set.ttl. Every name must be in known.
func Read(path string, known []string) (map[string]Value, error) {
	text, err := parse.File(path)
	if err != nil {
		return nil, fmt.Errorf("read the config file: %w", err)
	}
	r := reader{parse.Quote(path), known, map[string]Value{}}
	for documents := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		err := documents.Decode(&document)
		if errors.Is(err, io.EOF) {
			return r.values, nil
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", r.path, err)
		}
		if err := r.section("", document.Content[0]); err != nil {
			return nil, err
		}
	}
}

// reader collects the settings of one file. path is already quoted for messages.
type reader struct {
	path   string
	known  []string
	values map[string]Value
}

// section reads a YAML mapping. prefix is the dotted path that leads to it, such as "policy.set.". A key may be typed
// as a flag or as a variable is: --data-dir and DATA_DIR both mean data-dir.
func (r *reader) section(prefix string, node *yaml.Node) error {
	if node.Kind != yaml.MappingNode && node.Tag != "!!null" {
		return fmt.Errorf("%s, line %d: settings must be lines such as `memory: 64GiB`", r.path, node.Line)
	}
	for pair := range slices.Chunk(node.Content, 2) {
		name := prefix + strings.ReplaceAll(strings.ToLower(strings.TrimLeft(pair[0].Value, "-")), "_", "-")
		source := fmt.Sprintf("%s, line %d", r.path, pair[0].Line)
		var err error
		switch _, repeated := r.values[name]; {
		case repeated:
			err = fmt.Errorf("%s: %s is set twice", source, name)
		case slices.Contains([]string{"token", "tokens", "cluster-key"}, name) && pair[1].Kind != yaml.MappingNode:
			err = fmt.Errorf("%s: keep secrets out of the config file; did you mean %s-file?", source, name)
		case slices.Contains(r.known, name) && pair[1].Kind != yaml.MappingNode:
			err = r.value(name, source+": "+name, pair[1])
		case slices.ContainsFunc(r.known, func(known string) bool { return strings.HasPrefix(known, name+".") }):
			err = r.section(name+".", pair[1])
		case slices.Contains(r.known, name):
			err = fmt.Errorf("%s: %s must be a value or a list", source, name)
		default:
			err = fmt.Errorf("%s: there is no setting %.60q%s", source, name, r.hint(name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// value records a scalar, or a list of scalars, as the setting name.
func (r *reader) value(name, source string, node *yaml.Node) error {
	value, items := Value{Source: source}, []*yaml.Node{node}
	if node.Kind == yaml.SequenceNode {
		items = node.Content
	}
	for _, item := range items {
		if item.Kind != yaml.ScalarNode || item.Tag == "!!null" {
			return fmt.Errorf("%s must be a value or a list of values", source)
		}
		value.Items = append(value.Items, item.Value)
	}
	r.values[name] = value
	return nil
}

// hint returns advice to append to the error about an unknown name. It looks for a misspelt setting or section, and
// then for a setting that name abbreviates or that name lacks the section of.
func (r *reader) hint(name string) string {
	candidates := slices.Clone(r.known)
	for _, known := range r.known {
		if i := strings.LastIndex(known, "."); i > 0 {
			candidates = append(candidates, known[:i])
		}
	}
	if closest := Suggest(name, candidates); closest != "" {
		return fmt.Sprintf("; did you mean %s?", closest)
	}
	for _, known := range r.known {
		if strings.HasPrefix(known, name) || strings.HasSuffix(known, "."+name) {
			return fmt.Sprintf("; did you mean %s?", known)
		}
	}
	return "; the keys are the flags that `rdram serve --help` lists"
}

// Suggest returns the known name that is closest to name, or "" if none is within two edits. A tie goes to the first.
func Suggest(name string, known []string) (closest string) {
	least := 3
	for _, candidate := range known {
		// The check of the lengths saves computing the distance from a huge name.
		if len(name) < len(candidate)+least {
			if d := levenshtein.ComputeDistance(name, candidate); d < least {
				least, closest = d, candidate
			}
		}
	}
	return closest
}
