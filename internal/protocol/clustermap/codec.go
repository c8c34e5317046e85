package clustermap

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/wire"
)

// ErrMalformed reports bytes that are no map that a node could have encoded.
var ErrMalformed = errors.New("malformed cluster map")

// latestFormat is the format of the maps that this code writes, and the latest that it reads. An encoded map begins with a zero
// byte and its format. One of format 1 has neither, and begins with the length of the hash's name, which is not zero.
const latestFormat = 5

// Encode returns the map for a receiver that has version since already. It leaves out the partitions that have not
// changed after that version, and the members if none has. So with 0 it returns the whole map.
//
// Data folders keep these bytes, so a format never changes. A new field needs a new format, which [Map.Update] must read beside
// the old ones.
func (m *Map) Encode(since uint64) []byte {
	e := encoder{wire.NewEncoder([]byte{0, latestFormat}, math.MaxInt)}
	e.text(hashName)
	e.text(m.Name)
	e.numbers(m.Cluster, m.Version, since, uint64(m.Replicas), uint64(m.Lease), uint64(len(m.Partitions)), m.MembersVersion)
	if m.sendsMembers(since) {
		e.members(m)
	}
	e.numbers(m.LastLossVersion, packFlags(m.AutoReplicas)|uint64(len(m.Leaders))<<1)
	for _, record := range m.Leaders {
		e.numbers(uint64(record.ID), m.Version-record.Since)
	}
	e.numbers(uint64(m.Protocol), packFlags(m.FixedProtocol), uint64(len(m.Policies)))
	for _, p := range m.Policies {
		e.text(p.Prefix)
		e.numbers(packFlags(p.Cache, p.AllowArrays, p.Unreplicated, p.Detaching), uint64(p.TTL), uint64(p.Quota))
		e.text(p.Backing)
	}
	next := 0
	for number := range m.Partitions {
		p := &m.Partitions[number]
		if since > 0 && p.ChangedVersion <= since {
			continue
		}
		// Versions are counted back from the map's, which keeps them short.
		e.numbers(uint64(number-next), m.Version-p.ChangedVersion, m.Version-p.Epoch, m.Version-p.CreatedVersion, uint64(len(p.Replicas)))
		for _, id := range p.Replicas {
			e.numbers(m.place(id))
		}
		e.numbers(packFlags(p.Moving()) | uint64(p.Loss)<<1)
		if p.Moving() {
			e.numbers(m.place(p.Learner), m.place(p.Outgoing), m.place(p.Successor), p.LearnerSince)
		}
		next = number + 1
	}
	return e.Buffer()
}

// sendsMembers reports whether the members are encoded for a receiver that has version since.
func (m *Map) sendsMembers(since uint64) bool { return since == 0 || m.MembersVersion > since }

// place returns the number by which an encoded map names a member: its index plus 1, or 0 for no node.
func (m *Map) place(id NodeID) uint64 {
	if i, found := m.Index(id); found {
		return uint64(i + 1)
	}
	return 0
}

func (e *encoder) members(m *Map) {
	e.numbers(uint64(len(m.Members)))
	for _, member := range m.Members {
		e.numbers(uint64(member.ID), member.Capacity, packFlags(member.Down, member.Draining, member.Leaving, member.Voter, member.Excluded, member.Durable,
			member.RolledBack, member.DrainBlocked), member.Folder)
		e.text(member.Address)
		e.text(member.Zone)
		e.text(member.Host)
		e.numbers(uint64(member.Protocols.Min), uint64(member.Protocols.Max))
	}
	e.numbers(uint64(len(m.Removed)))
	for _, id := range m.Removed {
		e.numbers(uint64(id))
	}
}

// Update applies the result of [Map.Encode], in this or an earlier release, to m, which may be nil, and returns the new map.
// It returns m itself if the encoded map is not newer.
func (m *Map) Update(encoded []byte) (*Map, error) {
	if len(encoded) < 2 || encoded[0] != 0 {
		return m.decode(encoded, 1)
	}
	format := int(encoded[1])
	if format > latestFormat {
		return nil, fmt.Errorf("the cluster map has format %d, and this version of remotedram reads up to %d; upgrade it", format, latestFormat)
	}
	return m.decode(encoded[2:], format)
}

// decode is [Map.Update] for bytes of some format. It accepts any bytes.
func (m *Map) decode(encoded []byte, format int) (*Map, error) {
	d := &decoder{wire.NewDecoder(encoded), format}
	if hash := d.text(); hash != hashName && !d.Failed() {
		return nil, fmt.Errorf("the cluster places keys by hash %q, which this version of remotedram lacks", hash)
	}
	next := &Map{Name: d.text(), Cluster: d.number(), Version: d.number()}
	since := d.number()
	next.Replicas, next.Lease = d.upTo(MaxReplicas), time.Duration(d.number())
	count := d.upTo(MaxPartitions)
	switch {
	case d.Failed() || count == 0 || next.Replicas == 0 || next.Lease <= 0:
		return nil, ErrMalformed
	case m != nil && (m.Cluster != next.Cluster || len(m.Partitions) != count):
		return nil, fmt.Errorf("the map is of cluster %q (%016x), not %q (%016x)", next.Name, next.Cluster, m.Name, m.Cluster)
	case m != nil && next.Version <= m.Version:
		return m, nil
	case since == 0:
		next.Partitions = make([]Partition, count)
	case m != nil && since <= m.Version:
		next.Partitions = slices.Clone(m.Partitions)
	default:
		return nil, fmt.Errorf("%w: it has only the changes after version %d", ErrMalformed, since)
	}
	next.MembersVersion = next.Version
	if format >= 5 {
		next.MembersVersion = d.number()
	}
	if next.sendsMembers(since) {
		d.members(next)
	} else {
		next.Members, next.Removed = m.Members, m.Removed
	}
	next.LastLossVersion = d.number()
	if format >= 2 {
		packed := d.upTo(maxLeaders<<1 | 1)
		next.AutoReplicas = packed&1 != 0
		for range packed >> 1 {
			next.Leaders = append(next.Leaders, LeaderRecord{ID: NodeID(d.number()), Since: next.Version - d.number()})
		}
	}
	if format >= 5 {
		next.Protocol, next.FixedProtocol = d.protocol(), d.upTo(1) == 1
	}
	d.policies(next)
	for number := 0; len(d.Buffer()) > 0; number++ {
		number += d.upTo(count)
		if number >= count {
			return nil, ErrMalformed
		}
		next.Partitions[number] = d.partition(next)
	}
	if d.Failed() || !next.namesOnlyMembers() {
		return nil, ErrMalformed
	}
	return next, nil
}

func (m *Map) namesOnlyMembers() bool {
	stranger := func(id NodeID) bool { return m.Member(id) == nil }
	return !slices.ContainsFunc(m.Partitions, func(p Partition) bool {
		return slices.ContainsFunc(p.Replicas, stranger) || p.Learner != 0 && stranger(p.Learner) || p.Successor != 0 && stranger(p.Successor)
	})
}

func (d *decoder) members(m *Map) {
	m.Members = make([]Member, d.upTo(MaxMembers))
	var last NodeID
	for i := range m.Members {
		id, capacity, flags := NodeID(d.number()), d.number(), d.number()
		var folder uint64
		if d.format >= 2 {
			folder = d.number()
		}
		m.Members[i] = Member{
			ID: id, Capacity: capacity, Address: d.text(), Zone: d.text(), Host: d.text(),
			Down: flags&1 != 0, Draining: flags&2 != 0, Leaving: flags&4 != 0, Voter: flags&8 != 0, Excluded: flags&16 != 0, Durable: flags&32 != 0,
			RolledBack: flags&64 != 0, DrainBlocked: flags&128 != 0, Folder: folder,
		}
		if d.format >= 5 {
			m.Members[i].Protocols = compat.Range{Min: d.protocol(), Max: d.protocol()}
		}
		d.Require(id > last)
		last = id
	}
	for range d.upTo(maxRemoved) {
		m.Removed = append(m.Removed, NodeID(d.number()))
	}
}

func (d *decoder) policies(m *Map) {
	for i := range d.upTo(MaxPolicies) {
		prefix, flags := d.text(), d.number()
		p := Policy{Prefix: prefix, Cache: flags&1 != 0, AllowArrays: flags&2 != 0, TTL: time.Duration(d.number()), Quota: int64(d.number())}
		p.Unreplicated = d.format >= 3 && flags&4 != 0
		if d.format >= 4 {
			p.Backing, p.Detaching = d.text(), flags&8 != 0
		}
		d.Require(p.Check() == nil && (i == 0 || prefix > m.Policies[i-1].Prefix))
		m.Policies = append(m.Policies, p)
	}
}

func (d *decoder) partition(m *Map) Partition {
	node := func() NodeID {
		if place := d.upTo(len(m.Members)); place > 0 {
			return m.Members[place-1].ID
		}
		return 0
	}
	p := Partition{ChangedVersion: m.Version - d.number(), Epoch: m.Version - d.number(), CreatedVersion: m.Version - d.number()}
	for range d.upTo(len(m.Members)) {
		p.Replicas = append(p.Replicas, node())
	}
	flags := d.upTo(int(LossAccepted)<<1 | 1)
	p.Loss = Loss(flags >> 1)
	if flags&1 != 0 {
		p.Learner, p.Outgoing, p.Successor, p.LearnerSince = node(), node(), node(), d.number()
	}
	return p
}

func packFlags(flags ...bool) (packed uint64) {
	for i, set := range flags {
		if set {
			packed |= 1 << i
		}
	}
	return packed
}

// encoder writes the fields of a map.
type encoder struct{ wire.Coder }

func (e *encoder) text(text string) { wire.Bytes(&e.Coder, &text) }

func (e *encoder) numbers(numbers ...uint64) {
	for _, n := range numbers {
		e.Uint(n)
	}
}

// decoder reads the fields of a map of some format. It returns zeros once it has failed.
type decoder struct {
	wire.Coder
	format int
}

func (d *decoder) number() uint64 { return d.Uint(0) }

func (d *decoder) protocol() compat.Version { return compat.Version(d.upTo(math.MaxInt32)) }

// upTo reads a count, and fails if it is above limit.
func (d *decoder) upTo(limit int) int {
	n := d.number()
	d.Require(n <= uint64(limit))
	if d.Failed() {
		return 0
	}
	return int(n)
}

func (d *decoder) text() (text string) {
	wire.Bytes(&d.Coder, &text)
	return text
}
