//go:build ucx

package ucx

import (
	"context"
	"sort"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// registeredSpace is the node's memory as one NIC has registered it. The regions cover the memory in order, and each has one
// registration.
type registeredSpace struct {
	regions       []*proto.Region
	registrations []*binding.Registration
}

// registerSpace registers a node's memory with a NIC, in regions of at most limit bytes, each on a CPU near its pages.
// After an error nothing stays registered.
func registerSpace(ctx context.Context, n *nic, space *memory.Space, limit uint64) (registeredSpace, error) {
	size := limit
	// Where UCX takes one region at a time, large ones are better, because it may divide those among threads of its own.
	if binding.RegistersConcurrently() {
		size = regionSize(uint64(len(space.Bytes)), limit)
	}
	type registeredRegion struct {
		bytes        []byte
		registration *binding.Registration
	}
	made, err := registerRegions(ctx, space.Bytes, size, space.Placement.Each, func(region []byte) (registeredRegion, error) {
		registration, err := n.context.RegisterOnThisThread(region)
		return registeredRegion{region, registration}, err
	})
	s := registeredSpace{regions: make([]*proto.Region, len(made))}
	for i, r := range made {
		s.registrations = append(s.registrations, r.registration)
		if err == nil {
			s.regions[i], err = describe(r.bytes, r.registration)
		}
	}
	if err != nil {
		s.close()
		return registeredSpace{}, err
	}
	return s, nil
}

// describe returns what a peer needs to read b, which lies within registration.
func describe(b []byte, registration *binding.Registration) (*proto.Region, error) {
	rkey, err := registration.Pack()
	return &proto.Region{Address: uint64(memory.Address(b)), Length: uint64(len(b)), Rkey: rkey}, err
}

// registrationOf returns the registration in which b starts, and the part of b that lies in it. b must be the node's memory.
func (s *registeredSpace) registrationOf(b []byte) (*binding.Registration, []byte) {
	start := uint64(memory.Address(b))
	endOf := func(i int) uint64 { return s.regions[i].GetAddress() + s.regions[i].GetLength() }
	i := sort.Search(len(s.regions), func(i int) bool { return start < endOf(i) })
	return s.registrations[i], b[:min(uint64(len(b)), endOf(i)-start)]
}

func (s *registeredSpace) close() {
	for _, registration := range s.registrations {
		registration.Close()
	}
}
