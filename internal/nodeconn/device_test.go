package nodeconn

import (
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/transport/device"
)

type nicOnly struct{ device.Driver }

func (nicOnly) KeepsPins() bool { return false }
func (nicOnly) CanCopy() bool   { return false }

func TestMemoryThatCannotBeCopiedNeedsRDMA(t *testing.T) {
	gaudi := &device.Device{Driver: nicOnly{}, Type: "gaudi"}
	for _, path := range []Path{{Name: pathShm, OneSided: true}, {Name: pathUCX}, {Name: pathGRPC}} {
		if route, reason := RouteOf(path, gaudi); route != NoRoute || !strings.Contains(reason, "needs the ucx transport on an RDMA device") {
			t.Errorf("on %s the route is %s, since %s", path.Name, route, reason)
		}
	}
}
