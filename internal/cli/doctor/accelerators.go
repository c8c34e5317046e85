package doctor

import (
	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

// gaudi describes Intel's Gaudi driver without starting it, which only a process that has a card can do.
type gaudi struct{ device.Driver }

func (gaudi) Family() string    { return "gaudi" }
func (gaudi) Transport() string { return "gaudi_gdr, if this UCX has it" }
func (gaudi) CanCopy() bool     { return false }
func (gaudi) KeepsPins() bool   { return false }

// drivers returns the accelerator drivers that UCX finds on this host.
func drivers() []device.Driver {
	if ucx.HasGaudi() {
		return append([]device.Driver{gaudi{}}, ucx.Locator().Drivers...)
	}
	return ucx.Locator().Drivers
}

// CheckAccelerators lists the types of device memory that UCX knows on this host.
func CheckAccelerators() []Finding {
	f := &findings{check: "accelerator"}
	for _, driver := range drivers() {
		f.ok("%s memory, by UCX's %s", driver.Family(), driver.Transport())
	}
	if len(f.all) == 0 {
		f.ok("UCX finds none, so buffers must be in host memory")
	}
	return f.all
}

// routes reports how each driver's memory would reach a node over p, and warns unless that is the best route there is.
func (f *findings) routes(p client.Path) {
	f.check = "route"
	for _, driver := range drivers() {
		level, fix := Warning, "get a one-sided path to the node"
		route, reason := nodeconn.RouteOf(nodeconn.Path(p), &device.Device{Driver: driver, Type: driver.Family(), Exports: true})
		switch {
		case route == nodeconn.Direct, route == nodeconn.Staged && p.Name == "shm":
			level, fix = OK, ""
		case route == nodeconn.NoRoute:
			fix = "use --transport ucx, with an RDMA device that takes dma-bufs"
		case p.OneSided:
			fix = "load the vendor's peer-memory module, such as nvidia_peermem, or use a kernel and drivers with dma-buf"
		}
		f.add(level, fix, "%s memory to %s: %s, since %s", driver.Family(), p.Address, route, reason)
	}
}
