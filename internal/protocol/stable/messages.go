// Package stable converts between the types of package kvstore and the messages of the stable gRPC service, which
// proto/store.proto defines. A node and a client of any two releases must agree on what it does.
//
// The package has no locks and no I/O.
package stable

import (
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const (
	// PartSize is the most bytes of a value that this release puts into one message.
	PartSize = 1 << 20
	// StopTime is how long a node that stops waits for the calls that it has accepted.
	StopTime = 10 * time.Second
)

// DecodeGeneration returns the generation with these bytes. Bytes of another length give the zero generation, which no value has.
func DecodeGeneration(encoded []byte) (g kvstore.Generation) {
	if len(encoded) == len(g) {
		copy(g[:], encoded)
	}
	return g
}

// EncodeMembers returns the messages for a map's members.
func EncodeMembers(m *clustermap.Map) (nodes []*proto.StoreNode) {
	for _, member := range m.Members {
		nodes = append(nodes, &proto.StoreNode{
			Address: member.Address, Up: !member.Down, Durable: member.Durable, CapacityBytes: member.Capacity, Folder: member.Folder,
		})
	}
	return nodes
}

// EncodeInfo returns the message for an Info.
func EncodeInfo(info kvstore.Info) *proto.Info {
	return &proto.Info{
		Size: info.Size, Generation: info.Generation[:], Meta: info.Meta, ExpiresMillis: request.Millis(info.Expires),
		Pinned: info.Pinned, Striped: info.Striped, Versioned: info.Versioned,
	}
}

// DecodeInfo is the inverse of [EncodeInfo]. It returns the zero Info for nil.
func DecodeInfo(m *proto.Info) kvstore.Info {
	return kvstore.Info{
		Size: m.GetSize(), Generation: DecodeGeneration(m.GetGeneration()), Meta: m.GetMeta(), Expires: request.TimeOf(m.GetExpiresMillis()),
		Pinned: m.GetPinned(), Striped: m.GetStriped(), Versioned: m.GetVersioned(),
	}
}

// EncodeGet returns the request for a read.
func EncodeGet(key string, o *request.ReadOptions) *proto.GetRequest {
	m := &proto.GetRequest{Key: []byte(key), Clamp: o.Clamp, HoldNanos: int64(o.Hold), ForArray: o.RequireNonEvictable}
	switch o.Extent {
	case request.ExtentFrom:
		m.Extent = &proto.GetRequest_FromOffset{FromOffset: o.Offset}
	case request.ExtentRange:
		m.Extent = &proto.GetRequest_Range{Range: &proto.ByteRange{Offset: o.Offset, Length: o.Length}}
	case request.ExtentSuffix:
		m.Extent = &proto.GetRequest_SuffixLength{SuffixLength: o.Length}
	}
	if o.MustMatch {
		m.IfMatch = new(o.Match)[:]
	}
	if o.NoneMatch != (kvstore.Generation{}) {
		m.IfNoneMatch = new(o.NoneMatch)[:]
	}
	return m
}

// DecodeGet returns the options of a read.
func DecodeGet(m *proto.GetRequest) []kvstore.ReadOption {
	opts := []kvstore.ReadOption{kvstore.IfNoneMatch(DecodeGeneration(m.GetIfNoneMatch())), kvstore.Hold(time.Duration(m.GetHoldNanos()))}
	switch m.GetExtent().(type) {
	case *proto.GetRequest_FromOffset:
		opts = append(opts, kvstore.From(m.GetFromOffset()))
	case *proto.GetRequest_Range:
		opts = append(opts, kvstore.Range(m.GetRange().GetOffset(), m.GetRange().GetLength()))
	case *proto.GetRequest_SuffixLength:
		opts = append(opts, kvstore.Suffix(m.GetSuffixLength()))
	}
	if m.GetClamp() {
		opts = append(opts, kvstore.Clamp())
	}
	if len(m.GetIfMatch()) > 0 {
		opts = append(opts, kvstore.IfMatch(DecodeGeneration(m.GetIfMatch())))
	}
	if m.GetForArray() {
		opts = append(opts, request.NonEvictableRead)
	}
	return opts
}

// EncodeCondition returns the condition of a user's write, or nil if it has none.
func EncodeCondition(o *request.WriteOptions) *proto.WriteCondition {
	switch o.Condition {
	case request.ConditionNone:
		return nil
	case request.ConditionAbsent:
		return &proto.WriteCondition{Condition: &proto.WriteCondition_IfAbsent{IfAbsent: true}}
	default:
		return &proto.WriteCondition{Condition: &proto.WriteCondition_IfGeneration{IfGeneration: new(o.Generation)[:]}}
	}
}

// DecodeCondition returns the option for a condition, which may be nil.
func DecodeCondition(m *proto.WriteCondition) kvstore.WriteOption {
	_, compares := m.GetCondition().(*proto.WriteCondition_IfGeneration)
	if compares {
		return kvstore.IfGeneration(DecodeGeneration(m.GetIfGeneration()))
	}
	if m.GetIfAbsent() {
		return kvstore.IfAbsent()
	}
	return kvstore.WriteOption{}
}

// EncodePut returns the first request of a put of size bytes, without any of them.
func EncodePut(key string, o *request.WriteOptions, size int64) *proto.PutRequest {
	return &proto.PutRequest{
		Key: []byte(key), Condition: EncodeCondition(o), Meta: o.Meta, TtlNanos: int64(o.TTL),
		Pinned: o.Pinned, Whole: o.Whole, ForArray: o.RequireNonEvictable, ExpectedSize: size,
	}
}

// DecodePut returns the options in the first request of a put.
func DecodePut(m *proto.PutRequest) []kvstore.WriteOption {
	o := request.WriteOptions{Meta: m.GetMeta(), TTL: time.Duration(m.GetTtlNanos()), Pinned: m.GetPinned(), RequireNonEvictable: m.GetForArray()}
	opts := append(o.List(), DecodeCondition(m.GetCondition()), request.ExpectSize(m.GetExpectedSize()))
	if m.GetWhole() {
		opts = append(opts, kvstore.Whole())
	}
	return opts
}

// EncodeQuery returns the request for a listing.
func EncodeQuery(q kvstore.Query) *proto.ListRequest {
	return &proto.ListRequest{
		Prefix: []byte(q.Prefix), Start: []byte(q.Start), End: []byte(q.End), Delimiter: []byte(q.Delimiter), Limit: int64(q.Limit),
	}
}

// DecodeQuery is the inverse of [EncodeQuery].
func DecodeQuery(m *proto.ListRequest) kvstore.Query {
	return kvstore.Query{
		Prefix: string(m.GetPrefix()), Start: string(m.GetStart()), End: string(m.GetEnd()), Delimiter: string(m.GetDelimiter()),
		Limit: int(max(m.GetLimit(), 0)),
	}
}

// EncodePage returns the response for a page. It ends the page early at about [PartSize] bytes, so that the response stays
// below gRPC's default limit.
func EncodePage(page kvstore.Page) *proto.ListResponse {
	const otherFields = 64
	m := &proto.ListResponse{Next: []byte(page.Next)}
	var size int
	for _, entry := range page.Entries {
		if size >= PartSize {
			m.Next = []byte(entry.Key)
			break
		}
		m.Entries = append(m.Entries, &proto.ListEntry{Key: []byte(entry.Key), IsPrefix: entry.IsPrefix, Info: EncodeInfo(entry.Info)})
		size += len(entry.Key) + len(entry.Info.Meta) + otherFields
	}
	return m
}

// DecodePage returns the page in a response.
func DecodePage(m *proto.ListResponse) kvstore.Page {
	page := kvstore.Page{Next: string(m.GetNext())}
	for _, entry := range m.GetEntries() {
		page.Entries = append(page.Entries, kvstore.Entry{Key: string(entry.GetKey()), IsPrefix: entry.GetIsPrefix(), Info: DecodeInfo(entry.GetInfo())})
	}
	return page
}
