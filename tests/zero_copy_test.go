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
		testutil.SkipOnSim(t, "it may be built on a UCX that has no such report")
		t.Setenv("UCX_PROTO_INFO", "y")
		t.Setenv("UCX_PROTO_EMULATION_ENABLE", "n")
		node := path.Serve(t)
		actor := startActor(t, path, node)
		ask(t, actor, "ok", "put", "k", 1<<20, 1)
		ask(t, actor, 1, "get", "k")
		actor.Kill()
		node.Kill()
		if !readsWithoutACopy(actor.Log()) {
			t.Error("the client copies what it gets")
		}
		if !readsWithoutACopy(node.Log()) {
			t.Error("the node copies what it pulls")
		}
	}, testutil.RDMA)
}

// readsWithoutACopy reports whether a log's last table for gets has a zero-copy protocol for the largest sizes.
func readsWithoutACopy(log string) (zeroCopy bool) {
	var table string
	for line := range strings.Lines(log) {
		if name := operation.FindString(line); name != "" {
			table = name
		}
		if table == "ucp_get" && strings.Contains(line, "..inf") {
			zeroCopy = strings.Contains(line, "zero-copy")
		}
	}
	return zeroCopy
}

var operation = regexp.MustCompile(`ucp_[a-z]+`)
