//go:build !ucx

package ucx

import (
	"context"
	"log/slog"
	"net/netip"
	"os"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/proto"
)

// This file stands in for all the files that have the build tag "ucx". Keep its exported names in step with theirs.

// Built reports whether this program has UCX.
const Built = false

// Version is empty without UCX.
func Version() string { return "" }

// Transports returns [ErrNotBuilt].
func Transports([]string) ([]string, error) { return nil, ErrNotBuilt }

func setting(name string) string { return os.Getenv("UCX_" + name) }

var noDrivers device.Locator

// Locator returns a locator that has no drivers, and so finds only host memory.
func Locator() *device.Locator { return &noDrivers }

// Reaches is false without UCX.
func Reaches([]string, *device.Device) (_ bool, reason string) { return false, ErrNotBuilt.Error() }

// FindGaudi finds none without UCX.
func FindGaudi() {}

func transportsOn([]string) []string { return nil }

func providedPorts() []string { return nil }

// Host offers nothing without UCX.
type Host struct{}

// Digest returns 0, since there are no regions.
func (*Host) Digest() uint64 { return 0 }

// NewHost fails if config asks for anything that needs UCX.
func NewHost(_ context.Context, config HostConfig, _ *slog.Logger) (*Host, error) {
	if config.DemandsRDMA() || config.EmulateOn.IsValid() {
		return nil, ErrNotBuilt
	}
	return &Host{}, nil
}

// Modes returns none.
func (*Host) Modes() []proto.UCXMode { return nil }

// NICs returns none.
func (*Host) NICs() []*proto.NICStatus { return nil }

// Regions returns 0.
func (*Host) Regions() int { return 0 }

// Accept returns [ErrNotBuilt].
func (*Host) Accept(*proto.AttachUCX, netip.Addr, transport.Secret) (transport.Link, *proto.AttachedUCX, error) {
	return nil, nil, ErrNotBuilt
}

// Close does nothing.
func (*Host) Close() {}

// Fabric connects to nothing without UCX.
type Fabric struct{}

// NewFabric returns a fabric that connects to nothing.
func NewFabric([]string, Preference) *Fabric { return &Fabric{} }

// Register does nothing, since there is no NIC to register memory with.
func (*Fabric) Register([]byte, bool) (unregister func(), err error) { return func() {}, nil }

// FindRegistered reports that no memory is registered.
func (*Fabric) FindRegistered([]byte) (_ *device.Device, registered bool) { return nil, false }

// Counts returns zeros.
func (*Fabric) Counts() Counts { return Counts{} }

// NICs returns none.
func (*Fabric) NICs() []*proto.NICStatus { return nil }

// Dial returns [ErrNotBuilt].
func (*Fabric) Dial(context.Context, Choice, Target) (transport.Conn, []string, error) {
	return nil, nil, ErrNotBuilt
}

// Close does nothing.
func (*Fabric) Close() {}
