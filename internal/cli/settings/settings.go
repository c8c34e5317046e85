// Package settings reads a config file: YAML whose keys are flags' names, at its top or under a command's name.
package settings

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/remotedram/remotedram/internal/base/parse"
)

// Value is a setting's text as it was typed, or a list of such.
type Value struct {
	Items []string
	// Source says where it is, for errors.
	Source string
}

// Read returns a file's settings by name, such as memory or policy.set.ttl. All must be known.
func Read(path string, known []string) (map[string]Value, error) {
	text, err := parse.File(path)
	if err != nil {
		return nil, fmt.Errorf("read the config file: %w", err)
	}
	r := reader{parse.Quote(path), known, map[string]Value{}}
	for documents := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			return r.values, nil
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", r.path, err)
		} else if err := r.section("", document.Content[0]); err != nil {
			return nil, err
		}
	}
}

type reader struct {
	path   string
	known  []string
	values map[string]Value
}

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
			err = fmt.Errorf("%s: no secret belongs here; did you mean %s-file?", source, name)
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

func (r *reader) hint(name string) string {
	candidates := slices.Clone(r.known)
	for _, known := range r.known {
		if i := strings.LastIndex(known, "."); i > 0 {
			candidates = append(candidates, known[:i])
		}
	}
	if meant := Suggest(name, candidates); meant != "" {
		return fmt.Sprintf("; did you mean %s?", meant)
	} else if i := slices.IndexFunc(r.known, func(known string) bool { return strings.HasPrefix(known, name) || strings.HasSuffix(known, "."+name) }); i >= 0 {
		return fmt.Sprintf("; did you mean %s?", r.known[i])
	}
	return "; the keys are the flags that `rdram serve --help` lists"
}

// Suggest returns the known name that is a slip or two away, or "".
func Suggest(name string, known []string) (meant string) {
	least := 3
	for _, candidate := range known {
		if len(name) < len(candidate)+least {
			if d := distance(name, candidate); d < least {
				least, meant = d, candidate
			}
		}
	}
	return meant
}

// distance is Levenshtein's.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
