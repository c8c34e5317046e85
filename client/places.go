package client

import (
	"slices"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// places has the device of each of a call's buffers. It is nil if all are the host's.
type places []*device.Device

func locate(dialer *nodeconn.Dialer, stated kvstore.MemoryType, count int, buffer func(int) []byte) (found places, _ error) {
	for i := range count {
		d, err := dialer.Locate(buffer(i), stated)
		if err != nil {
			return nil, err
		} else if d == nil {
			continue
		} else if found == nil {
			found = make(places, count)
		}
		found[i] = d
	}
	return found, nil
}

func (p places) of(buffer int) *device.Device {
	if p == nil {
		return nil
	}
	return p[buffer]
}

// canCopy reports whether bytes that have come to the host can be passed on to the buffers.
func (p places) canCopy() bool {
	return !slices.ContainsFunc(p, func(d *device.Device) bool { return d != nil && !d.Driver.CanCopy() })
}
