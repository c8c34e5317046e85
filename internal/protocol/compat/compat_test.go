package compat

import (
	"errors"
	"strings"
	"testing"
)

func TestASessionHasTheNewestVersionThatIsAllowed(t *testing.T) {
	for name, c := range map[string]struct {
		client, node Range
		active, want Version
		advice       string
	}{
		"one release":                   {client: Range{1, 2}, node: Range{1, 2}, active: 2, want: 2},
		"an upgrade that is under way":  {client: Range{1, 2}, node: Range{1, 2}, active: 1, want: 1},
		"a client of the last release":  {client: Range{1, 2}, node: Range{2, 3}, active: 3, want: 2},
		"a client of the next release":  {client: Range{2, 3}, node: Range{1, 2}, active: 2, want: 2},
		"a client two releases behind":  {client: Range{1, 2}, node: Range{3, 4}, active: 3, advice: "upgrade the client"},
		"a client ahead of the cluster": {client: Range{2, 3}, node: Range{1, 2}, active: 1, advice: "upgrade the nodes"},
		"a client that states no range": {node: Range{1, 2}, active: 2, advice: "an earlier protocol, and the node protocols 1 to 2"},
	} {
		got, err := Agree(c.client, c.node, c.active)
		if got != c.want || errors.Is(err, ErrMismatch) != (c.want == 0) {
			t.Errorf("%s got version %d and %v, want %d", name, got, err, c.want)
		}
		if err != nil && !strings.Contains(err.Error(), c.advice) {
			t.Errorf("%s was told %q", name, err)
		}
	}
}

func TestAReleaseSpeaksAtMostTwoVersions(t *testing.T) {
	if Max-Min > 1 {
		t.Errorf("this release speaks %v; delete the code for the oldest", Own())
	}
}
