package ucx

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"
)

func TestSelectDevices(t *testing.T) {
	sys := fstest.MapFS{
		"mlx5_0/ports/1/state": {Data: []byte("4: ACTIVE\n")},
		"mlx5_0/ports/2/state": {Data: []byte("1: DOWN\n")},
		"mlx5_1/ports/1/state": {Data: []byte("4: ACTIVE\n")},
	}
	const found = "is missing or down; found: mlx5_0:1, mlx5_0:2 (down), mlx5_1:1"
	for _, c := range []struct{ names, netDevices, transports, want string }{
		{"", "", "", "[mlx5_0:1 mlx5_1:1]"},
		{"none", "", "", "[]"},
		{"mlx5_0", "", "", "[mlx5_0:1]"},
		{"mlx5_1:1", "mlx5_0:1", "", "[mlx5_1:1]"},
		{"mlx5_1,mlx5_0", "", "", "[mlx5_0:1 mlx5_1:1]"},
		{"", "mlx5_1:1,eth0", "", "[mlx5_1:1]"},
		{"", "^mlx5_1:1", "", "[mlx5_0:1]"},
		{"", "", "tcp,sm", "[]"},
		{"mlx5_0:2", "", "", found},
		{"mlx5_1 mlx5_9", "", "", found},
	} {
		t.Setenv("UCX_NET_DEVICES", c.netDevices)
		t.Setenv("UCX_TLS", c.transports)
		if ports, err := SelectDevicesIn(sys, strings.Fields(c.names)); !strings.Contains(fmt.Sprint(ports, err), c.want) {
			t.Errorf("%+v gave %v, %v", c, ports, err)
		}
	}
}
