package clustermap

import (
	"encoding/hex"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/compat"
)

// These are what each release wrote for [storedSample]. They never change.
var storedSamples = map[int]string{
	1: "07787868332d363401630987808080802000028094ebdc0302030180808080042903613a31017a016802010603623a32000003021003633a33000001040501036b762f0380c0e285e3688080400083808080802084808080802086808080802002020100008180808080208580808080208580808080200201020103010206",
	2: "000207787868332d363401630987808080802000028094ebdc030203018080808004694d03613a31017a0168020186010003623a3200000302100003633a330000010405050405020101036b762f0380c0e285e3688080400083808080802084808080802086808080802002020102008180808080208580808080208580808080200201020503010206",
	3: "000307787868332d363401630987808080802000028094ebdc030203018080808004694d03613a31017a0168020186010003623a3200000302100003633a330000010405050405020101036b762f0780c0e285e3688080400083808080802084808080802086808080802002020102008180808080208580808080208580808080200201020503010206",
	4: "000407787868332d363401630987808080802000028094ebdc030203018080808004694d03613a31017a0168020186010003623a3200000302100003633a330000010405050405020102036b762f0780c0e285e36880804000047365742f0800000973333a2f2f622f702f0083808080802084808080802086808080802002020102008180808080208580808080208580808080200201020503010206",
	5: "000507787868332d363401630987808080802000028094ebdc03020603018080808004694d03613a31017a01680c0d020186010003623a32000000000302100003633a330000000001040505040502010c0102036b762f0780c0e285e36880804000047365742f0800000973333a2f2f622f702f0083808080802084808080802086808080802002020102008180808080208580808080208580808080200201020503010206",
}

// storedSample uses every field that a format has.
func storedSample(format int) *Map {
	m := &Map{
		Name: "c", Cluster: 9, Version: 1<<eraShift + 7, Replicas: 2, Lease: time.Second, LastLossVersion: 5, Removed: []NodeID{4},
		Members: []Member{
			{ID: 1, Address: "a:1", Zone: "z", Host: "h", Capacity: 1 << 30, Down: true, Voter: true, Durable: true},
			{ID: 2, Address: "b:2", Capacity: 1, Draining: true, Leaving: true},
			{ID: 3, Address: "c:3", Capacity: 2, Excluded: true},
		},
		Partitions: []Partition{
			{Epoch: 3, CreatedVersion: 1, ChangedVersion: 4, Replicas: []NodeID{2, 1}},
			{Epoch: 2, CreatedVersion: 2, ChangedVersion: 6, Replicas: []NodeID{1, 2}, Learner: 3, LearnerSince: 6, Outgoing: 1, Successor: 2},
		},
		Policies: Policies{{Prefix: "kv/", Cache: true, AllowArrays: true, TTL: time.Hour, Quota: 1 << 20}},
	}
	if format >= 2 {
		m.AutoReplicas, m.Leaders = true, []LeaderRecord{{ID: 4, Since: m.Version - 5}, {ID: 2, Since: m.Version - 1}}
		m.Members[0].Folder, m.Members[0].RolledBack, m.Members[1].DrainBlocked = 77, true, true
		m.Partitions[0].Loss, m.Partitions[1].Loss = LossFound, LossAccepted
	}
	m.MembersVersion = m.Version
	m.Policies[0].Unreplicated = format >= 3
	if format >= 4 {
		m.Policies = append(m.Policies, Policy{Prefix: "set/", Backing: "s3://b/p/", Detaching: true})
	}
	if format >= 5 {
		m.MembersVersion = 6
		m.Protocol, m.FixedProtocol, m.Members[0].Protocols = 12, true, compat.Range{Min: 12, Max: 13}
	}
	return m
}

func TestAStoredMapOfEveryFormatIsRead(t *testing.T) {
	for format := 1; format <= latestFormat; format++ {
		encoded, err := hex.DecodeString(storedSamples[format])
		if err != nil {
			t.Fatal(err)
		}
		if got, err := (*Map)(nil).Update(encoded); err != nil || !reflect.DeepEqual(got, storedSample(format)) {
			t.Errorf("format %d was read as %+v, %v", format, got, err)
		}
	}
}

func TestTheStoredBytesChangeOnlyWithTheirFormat(t *testing.T) {
	if got := hex.EncodeToString(storedSample(latestFormat).Encode(0)); got != storedSamples[latestFormat] {
		t.Errorf("format %d is now written as %s", latestFormat, got)
	}
}

func TestStoredChangesApplyToTheirMap(t *testing.T) {
	first, second := versions()
	if got, err := first.Update(second.Encode(first.Version)); err != nil || !reflect.DeepEqual(got, second) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAStoredMapOfALaterFormatIsRefused(t *testing.T) {
	encoded := storedSample(latestFormat).Encode(0)
	encoded[1]++
	if _, err := (*Map)(nil).Update(encoded); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("a later format gave %v", err)
	}
}
