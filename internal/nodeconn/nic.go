package nodeconn

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/proto"
)

// NIC describes an RDMA port that a process uses. It converts to the public client.NIC, which documents the fields.
type NIC struct {
	Name                                             string
	NUMANode                                         int
	Polled                                           bool
	BitsPerSecond, LockedBytes, MovedBytes, Failures uint64
}

// NICOf converts a NIC's status.
func NICOf(s *proto.NICStatus) NIC {
	return NIC{
		Name: s.GetName(), NUMANode: int(s.GetNumaNode()), Polled: s.GetPolled(), BitsPerSecond: s.GetBitsPerSecond(),
		LockedBytes: s.GetLockedBytes(), MovedBytes: s.GetMovedBytes(), Failures: s.GetFailures(),
	}
}

// String returns a line such as "mlx5_0:1 (200 Gb/s, NUMA node 0): 64 GiB locked, 3.0 TiB moved".
func (n NIC) String() string {
	var traits []string
	if n.BitsPerSecond > 0 {
		traits = append(traits, fmt.Sprintf("%g Gb/s", float64(n.BitsPerSecond)/1e9))
	}
	if n.NUMANode >= 0 {
		traits = append(traits, fmt.Sprint("NUMA node ", n.NUMANode))
	}
	if n.Polled {
		traits = append(traits, "polled")
	}
	text := n.Name
	if len(traits) > 0 {
		text += " (" + strings.Join(traits, ", ") + ")"
	}
	text += fmt.Sprintf(": %s locked, %s moved", humanize.IBytes(n.LockedBytes), humanize.IBytes(n.MovedBytes))
	if n.Failures > 0 {
		text += fmt.Sprintf(", failed rails: %d", n.Failures)
	}
	return text
}
