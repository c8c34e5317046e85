package clustermap

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"
)

// ErrMalformed is bytes that no node encodes.
var ErrMalformed = errors.New("malformed partition map")

// wireFormat is the layout of the maps that nodes and clients send each other. It may change
// with the protocol. A new layout takes the next number, and leaves the stored ones as they are.
const wireFormat = 2

// Encode returns what a holder of version since lacks: all but the partitions that
// have not changed after it. With 0 that is the whole map. It is for the wire alone.
func (m *Map) Encode(since uint64) []byte { return m.appendFormat2(nil, since) }

// appendFormat2 must not change, since data folders have its bytes. Integers are varints.
func (m *Map) appendFormat2(e encoder, since uint64) []byte {
	e.text(hashName)
	e.text(m.Name)
	e.numbers(m.Cluster, m.Version, since, uint64(m.Replicas), uint64(m.Lease), uint64(len(m.Partitions)), uint64(len(m.Members)))
	places := make(map[NodeID]uint64, len(m.Members))
	for i, member := range m.Members {
		places[member.ID] = uint64(i + 1)
		e.numbers(uint64(member.ID), member.Capacity, packFlags(member.Down, member.Draining, member.Leaving, member.Voter, member.Excluded, member.Durable,
			member.RolledBack, member.DrainBlocked), member.Folder)
		e.text(member.Address)
		e.text(member.Zone)
		e.text(member.Host)
	}
	e.numbers(uint64(len(m.Removed)))
	for _, id := range m.Removed {
		e.numbers(uint64(id))
	}
	e.numbers(m.LastLossVersion, packFlags(m.AutoReplicas)|uint64(len(m.Authors))<<1)
	for _, author := range m.Authors {
		e.numbers(uint64(author.ID), m.Version-author.Since)
	}
	e.numbers(uint64(len(m.Policies)))
	for _, p := range m.Policies {
		e.text(p.Prefix)
		e.numbers(packFlags(p.Cache, p.AllowArrays), uint64(p.TTL), uint64(p.Quota))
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
			e.numbers(places[id])
		}
		e.numbers(packFlags(p.Moving()) | uint64(p.Loss)<<1)
		if p.Moving() {
			e.numbers(places[p.Learner], places[p.Outgoing], places[p.Successor], p.LearnerSince)
		}
		next = number + 1
	}
	return e
}

// Update returns the map that encoded makes of m, which may be nil. That is m itself unless the other is newer.
func (m *Map) Update(encoded []byte) (*Map, error) { return m.decode(encoded, wireFormat) }

func (m *Map) decode(encoded []byte, format int) (*Map, error) {
	d := &decoder{rest: encoded, format: format}
	if hash := d.text(); hash != hashName && !d.failed {
		return nil, fmt.Errorf("the cluster places keys by hash %q, which this version of remotedram lacks", hash)
	}
	next := &Map{Name: d.text(), Cluster: d.number(), Version: d.number()}
	since := d.number()
	next.Replicas, next.Lease = d.upTo(MaxReplicas), time.Duration(d.number())
	count := d.upTo(MaxPartitions)
	switch {
	case d.failed || count == 0 || next.Replicas == 0 || next.Lease <= 0:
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
	d.members(next)
	next.LastLossVersion = d.number()
	if format >= 2 {
		packed := d.upTo(maxAuthors<<1 | 1)
		next.AutoReplicas = packed&1 != 0
		for range packed >> 1 {
			next.Authors = append(next.Authors, Author{ID: NodeID(d.number()), Since: next.Version - d.number()})
		}
	}
	d.policies(next)
	for number := 0; len(d.rest) > 0 && !d.failed; number++ {
		if number += d.upTo(count); number >= count {
			return nil, ErrMalformed
		}
		next.Partitions[number] = d.partition(next)
	}
	if d.failed || !next.namesOnlyMembers() {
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
		id, capacity, flags, folder := NodeID(d.number()), d.number(), d.number(), d.numberSince(2)
		m.Members[i] = Member{
			ID: id, Capacity: capacity, Address: d.text(), Zone: d.text(), Host: d.text(),
			Down: flags&1 != 0, Draining: flags&2 != 0, Leaving: flags&4 != 0, Voter: flags&8 != 0, Excluded: flags&16 != 0, Durable: flags&32 != 0,
			RolledBack: flags&64 != 0, DrainBlocked: flags&128 != 0, Folder: folder,
		}
		d.failed, last = d.failed || id <= last, id
	}
	for range d.upTo(maxRemoved) {
		m.Removed = append(m.Removed, NodeID(d.number()))
	}
}

func (d *decoder) policies(m *Map) {
	for i := range d.upTo(MaxPolicies) {
		prefix, flags := d.text(), d.number()
		p := Policy{Prefix: prefix, Cache: flags&1 != 0, AllowArrays: flags&2 != 0, TTL: time.Duration(d.number()), Quota: int64(d.number())}
		d.failed = d.failed || p.Check() != nil || i > 0 && prefix <= m.Policies[i-1].Prefix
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

type encoder []byte

func (e *encoder) numbers(numbers ...uint64) {
	for _, n := range numbers {
		*e = binary.AppendUvarint(*e, n)
	}
}

func (e *encoder) text(text string) {
	e.numbers(uint64(len(text)))
	*e = append(*e, text...)
}

// decoder returns zeros once it has failed.
type decoder struct {
	rest   []byte
	format int
	failed bool
}

// numberSince reads a field that formats before this one lack, and is 0 in those.
func (d *decoder) numberSince(format int) uint64 {
	if d.format < format {
		return 0
	}
	return d.number()
}

func (d *decoder) number() uint64 {
	n, length := binary.Uvarint(d.rest)
	if d.failed = d.failed || length <= 0; d.failed {
		return 0
	}
	d.rest = d.rest[length:]
	return n
}

func (d *decoder) upTo(limit int) int {
	n := d.number()
	if d.failed = d.failed || n > uint64(limit); d.failed {
		return 0
	}
	return int(n)
}

func (d *decoder) text() string {
	n := d.upTo(max(len(d.rest)-1, 0))
	if d.failed = d.failed || n > len(d.rest); d.failed {
		return ""
	}
	text := string(d.rest[:n])
	d.rest = d.rest[n:]
	return text
}
