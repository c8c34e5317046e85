package chaos

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/network"
)

// trio is three nodes on hosts of their own, for a test with one fault in it.
type trio struct {
	t     *testing.T
	net   *network.Network
	nodes [3]testutil.Node
}

func newTrio(t *testing.T) *trio { return &trio{t: t, net: network.New(t, 3)} }

func (s *trio) serve(host int, flags ...string) {
	args := []string{"serve", "--partitions=64", "--insecure", "--memory=8MiB", "--devices=none", "--transport=grpc", "--bootstrap-expect=3"}
	args = append(args, "--listen", s.address(host), "--join", s.address(2))
	s.nodes[host] = testutil.Ready(testutil.Spawn(s.t, s.command(host, append(args, flags...)...)))
}

func (s *trio) address(host int) string { return s.net.IP(host) + ":7400" }

func (s *trio) command(host int, args ...string) *exec.Cmd {
	command := s.net.Command(host, testutil.Program(s.t, "rdram"), args...)
	command.Env = append(os.Environ(), "RDRAM_TRANSPORT=grpc", "RDRAM_ADDR="+s.address(host))
	return command
}

// run runs a client command on a host, against that host's node.
func (s *trio) run(host int, args ...string) (string, error) {
	output, err := s.command(host, args...).CombinedOutput()
	return string(output), err
}

func (s *trio) must(host int, args ...string) {
	s.t.Helper()
	if output, err := s.run(host, args...); err != nil {
		s.t.Fatalf("rdram %v: %v: %s", args, err, output)
	}
}

// await returns once the status at a host has all these words.
func (s *trio) await(host int, words ...string) {
	s.t.Helper()
	testutil.Await(s.t, fmt.Sprint(words), func() bool {
		time.Sleep(50 * time.Millisecond)
		status, _ := s.run(host, "status")
		for _, word := range words {
			if !strings.Contains(status, word) {
				return false
			}
		}
		return true
	})
}
