package ucx

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

// addDevice makes up a PCI device at path, and a link to it.
func addDevice(t *testing.T, s sysfs, link, path, numaNode string) {
	t.Helper()
	folder, link := filepath.Join(string(s), "devices", path), filepath.Join(string(s), link)
	err := errors.Join(
		os.MkdirAll(folder, 0o700), os.WriteFile(filepath.Join(folder, "numa_node"), []byte(numaNode+"\n"), 0o600),
		os.MkdirAll(filepath.Dir(link), 0o700), os.Symlink(folder, link),
	)
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheNearestNICIsBehindTheSameSwitchAndThenOnTheSameCPU(t *testing.T) {
	s := sysfs(t.TempDir())
	addDevice(t, s, "bus/pci/devices/0000:1a:00.0", "pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:00.0/0000:1a:00.0", "0")
	addDevice(t, s, "class/infiniband/switch/device", "pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:01.0/0000:1b:00.0", "0")
	addDevice(t, s, "class/infiniband/bridge/device", "pci0000:16/0000:16:04.0/0000:20:00.0/0000:21:00.0/0000:22:00.0", "0")
	addDevice(t, s, "class/infiniband/cpu/device", "pci0000:3a/0000:3a:00.0/0000:3b:00.0", "0")
	addDevice(t, s, "class/infiniband/far/device", "pci0000:97/0000:97:00.0/0000:98:00.0", "1")

	gpu, last := s.placeOfPCI("0000:1a:00.0"), 0
	for _, port := range []string{"switch:1", "bridge:1", "cpu:1", "far:1"} {
		next := distance(gpu, s.placeOfPort(port))
		if next <= last {
			t.Errorf("%s is at %d from the GPU, and the one before it at %d", port, next, last)
		}
		last = next
	}
	memory := place{numa: 1}
	if distance(memory, s.placeOfPort("far:1")) >= distance(memory, s.placeOfPort("cpu:1")) {
		t.Error("the NIC of the memory's NUMA node is not the nearer one")
	}
	if distance(memory, s.placeOfPort("unknown:1")) != sameNUMANode {
		t.Error("a NIC without a place counts as far")
	}
}

func TestALinksRateIsRead(t *testing.T) {
	s := sysfs(t.TempDir())
	port := filepath.Join(string(s), "class/infiniband/mlx5_0/ports/1")
	if err := errors.Join(os.MkdirAll(port, 0o700), os.WriteFile(filepath.Join(port, "rate"), []byte("2.5 Gb/sec (1X SDR)\n"), 0o600)); err != nil {
		t.Fatal(err)
	}
	if known, unknown := s.rateOf("mlx5_0:1"), s.rateOf("mlx5_0:2"); known != 2.5e9 || unknown != 0 {
		t.Errorf("the rates are %d and %d", known, unknown)
	}
}
