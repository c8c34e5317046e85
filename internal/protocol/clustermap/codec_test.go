package clustermap

import (
	"bytes"
	"reflect"
	"testing"
	"time"
)

func versions() (first, second *Map) {
	d := (&Map{Name: "c", Cluster: 9, Replicas: 2, Lease: time.Second, Partitions: make([]Partition, 300)}).Draft()
	for id := NodeID(1); id <= 3; id++ {
		d.SetMember(Member{
			ID: id << 60, Address: "a", Zone: "z", Host: "h", Capacity: 1 << 40, Down: id == 1, Voter: id == 2, Leaving: id == 3,
			Durable: id > 1, Folder: uint64(id-1) << 50, RolledBack: id == 2, DrainBlocked: id == 3,
		})
	}
	for number := range d.Partitions {
		d.Edit(number).Replicas = []NodeID{NodeID(2+number%2) << 60}
	}
	d.Edit(7).Replicas = []NodeID{1 << 60, 2 << 60}
	first, d = d.Map, d.Draft()
	d.RemoveMember(1 << 60)
	p := d.Edit(298)
	p.Learner, p.LearnerSince, p.Outgoing = 3<<60, d.Version, 2<<60
	p.Loss = LossAccepted
	d.SetReplicas(3, true)
	return first, d.Map
}

func TestAMapIsItsWholeOrItsChanges(t *testing.T) {
	first, second := versions()
	for _, base := range []*Map{nil, first, second} {
		since := first.Version
		if base == nil {
			since = 0
		}
		if got, err := base.Update(second.Encode(since)); err != nil || !reflect.DeepEqual(got, second) {
			t.Errorf("from version %d: %v", since, err)
		}
	}
	if whole, changes := len(second.Encode(0)), len(second.Encode(first.Version)); changes > whole/10 {
		t.Errorf("two changes take %d bytes of %d", changes, whole)
	}
	if _, err := (*Map)(nil).Update(second.Encode(first.Version)); err == nil {
		t.Error("changes were applied to no map")
	}
	if _, err := (&Map{Cluster: 8}).Update(second.Encode(0)); err == nil {
		t.Error("another cluster's map was taken")
	}
}

func TestKeysStayWhereTheyAre(t *testing.T) {
	m := &Map{Partitions: make([]Partition, 4096)}
	if got := [2]int{m.PartitionOf(""), m.PartitionOf("a")}; got != [2]int{0x2d0, 0xe6c} {
		t.Fatalf("the hash has changed, and not its name: %x", got)
	}
}

func FuzzMap(f *testing.F) {
	first, second := versions()
	f.Add(second.Encode(0))
	f.Add(second.Encode(first.Version))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		m, err := first.Update(encoded)
		if err != nil {
			return
		}
		for _, p := range m.Partitions {
			for _, id := range p.Replicas {
				if m.Member(id) == nil {
					t.Fatalf("replica %v is no member", id)
				}
			}
		}
	})
}

func TestMembersAreSentOnlyWhenTheyHaveChanged(t *testing.T) {
	_, base := versions()
	d := base.Draft()
	d.Edit(3).Loss = LossFound
	change := d.Encode(base.Version)
	if bytes.Contains(change, []byte(base.Members[0].Address)) {
		t.Error("a change of one partition has the members")
	}
	if got, err := base.Update(change); err != nil || !reflect.DeepEqual(got, d.Map) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestCachedEncodingsAreThoseOfTheirMap(t *testing.T) {
	first, second := versions()
	var cache EncodingCache
	for _, m := range []*Map{first, second, second, first} {
		for since := range uint64(2 * maxCached) {
			if !bytes.Equal(cache.Encode(m, since%20), m.Encode(since%20)) {
				t.Fatalf("version %d differs since %d", m.Version, since%20)
			}
		}
	}
}
