package tests

import (
	"regexp"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
)

// UCX reports the protocol that it chose for each range of sizes.
func TestUCXMovesRegisteredMemoryWithoutACopy(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		t.Setenv("UCX_PROTO_INFO", "y")
		t.Setenv("UCX_PROTO_EMULATION_ENABLE", "n")
		actor := startActor(t, path, node)
		ask(t, actor, "ok", "put", "k", 1<<20, 1)
		ask(t, actor, 1, "get", "k")
		actor.Kill()
		var table string
		zeroCopy := map[string]bool{}
		for line := range strings.Lines(actor.Log()) {
			if name := operation.FindString(line); name != "" {
				table = name
			}
			if strings.Contains(line, "..inf") {
				zeroCopy[table] = strings.Contains(line, "zero-copy")
			}
		}
		if !zeroCopy["ucp_get"] || !zeroCopy["ucp_put"] {
			t.Errorf("large transfers without a copy: %v", zeroCopy)
		}
	}, testutil.RDMA)
}

var operation = regexp.MustCompile(`ucp_[a-z]+`)
