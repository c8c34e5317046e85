//go:build ucx

package ucx

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sort"
	"sync"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// maxTransfers bounds a session's transfers under way.
const maxTransfers = 16

// wordOffset is where a session's word seems to lie in the node's memory, far past the end, so that it can be read like
// any other piece.
const wordOffset = math.MaxUint64 - wordSize

// remoteMemory is a session's one-sided access to a node's memory. It implements [transport.Memory] and
// [transport.DeviceMemory]. transfer.go says how bytes move.
type remoteMemory struct {
	fabric *Fabric
	link   *link
	// regions has, for each rail that was usable at first, the ranges that it can read, in order.
	regions [][]region
	// word is the value of the session's word while the session lasts.
	word uint64
	// spansNUMANodes is whether the NICs differ in their distance to the host's memory.
	spansNUMANodes bool

	// Each transfer under way has a slot, and owns the state of that index.
	slots     transport.SlotPool
	transfers [maxTransfers]transfer
	// pullSlots has the link's slots for pulls, counted from the first of them.
	pullSlots transport.SlotPool
}

// region is one registered range of the node's memory.
type region struct {
	// start and end are offsets in the node's memory. remote is the virtual address of start in the node's process.
	start, end, remote uint64
	key                binding.RemoteKey
}

// newRemoteMemory unpacks the node's rkeys, which the rails' endpoints own.
func newRemoteMemory(f *Fabric, l *link, node *proto.AttachedUCX) (*remoteMemory, error) {
	m := &remoteMemory{fabric: f, link: l, word: node.GetWord(), regions: make([][]region, len(l.rails))}
	m.slots.Init(maxTransfers)
	m.pullSlots.Init(pullSlots)
	firstTurn := rand.IntN(1 << 16)
	for i := range m.transfers {
		m.transfers[i].turn = firstTurn + i
	}
	for i, r := range l.rails {
		if !l.usableRails().has(i) {
			continue
		}
		var err error
		m.regions[i], err = unpackRegions(r.endpoint, node.GetNics()[r.peerIndex])
		if err != nil && l.usableRails().has(i) {
			return nil, err
		}
		m.spansNUMANodes = m.spansNUMANodes || r.nic.place.numa != l.rails[0].nic.place.numa
	}
	return m, nil
}

func unpackRegions(endpoint *binding.Endpoint, n *proto.AttachedNIC) (regions []region, _ error) {
	var start uint64
	for i, r := range append(slices.Clone(n.GetRegions()), n.GetWord()) {
		key, err := endpoint.Unpack(r.GetRkey())
		if err != nil {
			return nil, err
		} else if i == len(n.GetRegions()) {
			start = wordOffset
		}
		regions = append(regions, region{start, start + r.GetLength(), r.GetAddress(), key})
		start += r.GetLength()
	}
	return regions, nil
}

// regionOf returns the region that has an offset, on one rail.
func (m *remoteMemory) regionOf(rail int, offset uint64) (*region, error) {
	regions := m.regions[rail]
	i := sort.Search(len(regions), func(i int) bool { return regions[i].end > offset })
	if i == len(regions) || offset < regions[i].start {
		return nil, transport.ErrOutside
	}
	return &regions[i], nil
}

func (m *remoteMemory) Read(ctx context.Context, pieces []transport.Piece) error {
	return m.MoveDevice(ctx, nil, pieces, false)
}

func (m *remoteMemory) Write(ctx context.Context, pieces []transport.Piece) error {
	return m.MoveDevice(ctx, nil, pieces, true)
}

// MoveDevice implements [transport.DeviceMemory]. It also takes a nil device, for the host.
func (m *remoteMemory) MoveDevice(ctx context.Context, d *device.Device, pieces []transport.Piece, write bool) error {
	slot, err := m.slots.Acquire(ctx)
	if err != nil {
		return err
	}
	defer m.slots.Release(slot)
	t := &m.transfers[slot]
	err = t.move(ctx, m, d, pieces, write)
	if err != nil || write || !slices.ContainsFunc(pieces, func(p transport.Piece) bool { return p.Handle != 0 }) {
		return err
	}
	return m.checkWord(ctx, t)
}

var errSessionEnded = fmt.Errorf("%w: the node has ended the session", transport.ErrPeerGone)

// checkWord returns an error unless the session still lasts at the node.
func (m *remoteMemory) checkWord(ctx context.Context, t *transfer) error {
	word := make([]byte, wordSize)
	if err := t.move(ctx, m, nil, []transport.Piece{{Addr: wordOffset, Buf: word}}, false); err != nil {
		return err
	} else if binary.NativeEndian.Uint64(word) != m.word {
		return errSessionEnded
	}
	return nil
}

// Registered implements [transport.DeviceMemory].
func (m *remoteMemory) Registered(b []byte) bool {
	return slices.ContainsFunc(m.link.rails, func(r rail) bool { return m.fabric.registrationOf(r.nic, b) != nil })
}

// devicePlaces has the place of each accelerator that has been asked for, by its PCI address.
var devicePlaces sync.Map

// placeOf returns the place from which a transfer of b should be near. b is on the device d, or on the host if d is nil.
func (m *remoteMemory) placeOf(b []byte, d *device.Device) place {
	switch {
	case d != nil && d.PCIAddress != "":
		known, found := devicePlaces.Load(d.PCIAddress)
		if !found {
			known, _ = devicePlaces.LoadOrStore(d.PCIAddress, realSysfs.placeOfPCI(d.PCIAddress))
		}
		return known.(place)
	case d != nil || !m.spansNUMANodes:
		return place{numa: -1}
	case len(b) >= inPlaceFrom && m.Registered(b):
		return place{numa: memory.NUMANodeOf(b)}
	default:
		// This CPU will copy the bytes.
		return place{numa: memory.CurrentNUMANode()}
	}
}
