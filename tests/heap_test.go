package tests

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
)

// Advice for huge pages stays on malloc's memory after it is freed, and then keeps that memory from being trimmed. A node ends its
// worker over TCP with the last session, so it would grow with each client that comes and goes.
func TestUCXOverTCPAsksForNoHugePagesOnTheHeap(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		// UCX takes the buffers in question when it first sends a short message without a copy, which on loopback it would seldom choose to.
		t.Setenv("UCX_ZCOPY_THRESH", "1")
		node := path.Serve(t)
		before := advisedMappings(t, node.PID())
		actor := startActor(t, path, node)
		ask(t, actor, "ok", "put", "k", 100, 1)
		ask(t, actor, 1, "get", "k")
		if after := advisedMappings(t, node.PID()); !slices.Equal(after, before) {
			t.Errorf("the private mappings that ask for huge pages were %q, and are now %q", before, after)
		}
	}, testutil.UCXOverTCP)
}

// advisedMappings returns the addresses of a process's private mappings that have the flag "hg", which MADV_HUGEPAGE sets.
func advisedMappings(t *testing.T, pid int) (addresses []string) {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/smaps"))
	must(t, err)
	for _, match := range regexp.MustCompile(`(?ms)^(\w+-\w+) (\S+) .*?^VmFlags:(.*?)$`).FindAllStringSubmatch(string(text), -1) {
		if match[2] == "rw-p" && slices.Contains(strings.Fields(match[3]), "hg") {
			addresses = append(addresses, match[1])
		}
	}
	return addresses
}
