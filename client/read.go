package client

import (
	"context"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/lookup"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/kvstore"
)

// destination is where a read puts its bytes.
type destination uint8

const (
	intoNothing destination = iota
	intoNew
	intoDst
	intoParts
)

type readRequest struct {
	key    string
	plan   request.ReadOptions
	into   destination
	memory kvstore.MemoryType
	dst    []byte
	parts  []kvstore.Part
}

type readResult struct {
	value []byte
	info  kvstore.Info
	err   error
}

// read is one key's get, whichever way its bytes come.
type read struct {
	readRequest
	readResult
	// done is whether the result is final.
	done      bool
	oneSided  bool
	partition int
	// mustAsk is set if only the node can do it.
	mustAsk bool
	// devices has that of dst or of each part, and is empty if all are the host's.
	devices places
	// spans is the bytes to fetch. They are not held yet.
	spans []nodeconn.Extent
	// get is the request, if the read needs one.
	get request.Get

	lookup lookup.Lookup
	step   lookup.Step
}

func (r *read) start(dialer *nodeconn.Dialer, req *readRequest) {
	r.readRequest, r.done, r.oneSided = *req, false, false
	if len(r.key) > kvstore.MaxKeySize || r.plan.Hold != 0 {
		if err := request.CheckRead(r.key, &r.plan); err != nil {
			r.fail(err)
		}
	}
	var err error
	if r.into == intoDst {
		r.devices, err = locate(dialer, r.memory, 1, func(int) []byte { return r.dst })
	} else {
		r.devices, err = locate(dialer, r.memory, len(r.parts), func(i int) []byte { return r.parts[i].Buf })
	}
	if err != nil {
		r.fail(err)
	}
}

func (r *read) fail(err error) {
	r.readResult, r.done = readResult{err: err}, true
	r.clearParts()
}

func (r *read) clearParts() {
	for i := range r.parts {
		r.parts[i].N = 0
	}
}

// resolve sets the result that the read has, and the spans that it needs, if
// info describes the value. It may be called again with another.
func (r *read) resolve(info kvstore.Info) {
	r.info = info
	r.info.Meta, r.value, r.err, r.spans = append([]byte(nil), info.Meta...), nil, nil, r.spans[:0]
	if r.into == intoParts {
		if r.err = r.resolveParts(); r.err != nil {
			r.spans = r.spans[:0]
			r.clearParts()
		}
		return
	}
	offset, length, err := r.plan.Select(info.Size, info.Generation)
	switch {
	case err != nil || r.into == intoNothing:
		r.err = err
	case r.into == intoNew:
		r.value = make([]byte, length)
	case length > int64(len(r.dst)):
		r.err = io.ErrShortBuffer
	default:
		r.value = r.dst[:length]
	}
	r.addSpan(offset, r.value, 0)
}

func (r *read) resolveParts() error {
	terms := r.planFor(0, 0)
	if _, _, err := terms.Select(r.info.Size, r.info.Generation); err != nil {
		return err
	}
	for i := range r.parts {
		part := &r.parts[i]
		terms.Offset, terms.Length = part.Offset, int64(len(part.Buf))
		offset, length, err := terms.Select(r.info.Size, r.info.Generation)
		if err != nil {
			return err
		}
		part.N = int(length)
		r.addSpan(offset, part.Buf[:length], i)
	}
	return nil
}

// planFor returns the read's conditions with another range.
func (r *read) planFor(offset, length int64) request.ReadOptions {
	terms := r.plan
	terms.Extent, terms.Offset, terms.Length = request.ExtentRange, offset, length
	return terms
}

func (r *read) addSpan(offset int64, buf []byte, part int) {
	if len(buf) > 0 {
		r.spans = append(r.spans, nodeconn.Extent{Offset: uint64(offset), Buf: buf, Device: r.devices.of(part)})
	}
}

// fill copies the spans from data, which is the value from offset on, and
// reports whether it had them all. A device's failure becomes the read's result.
func (r *read) fill(data []byte, offset uint64) bool {
	for _, span := range r.spans {
		at := span.Offset - offset
		if at > uint64(len(data)) || len(data[at:]) < len(span.Buf) {
			return false
		} else if err := span.Device.Fill(span.Buf, data[at:]); err != nil {
			r.readResult = readResult{err: err}
			r.clearParts()
			break
		}
	}
	return true
}

// request returns the read as a request to the node.
func (r *read) request(s *nodeconn.Session) *request.Get {
	req := &r.get
	*req = request.Get{Key: r.key, Options: r.plan, Want: request.WantBytes, Handle: s.NewHandle(), MaxBytes: math.MaxInt64, Inline: uint64(s.Inline)}
	if !r.devices.canCopy() {
		req.Inline = 0
	}
	switch r.into {
	case intoNothing:
		req.Want = request.WantInfo
	case intoDst:
		req.MaxBytes = uint64(len(r.dst))
	case intoParts:
		req.Options = r.planFor(cover(r.parts))
		req.Options.Clamp = true
	}
	return req
}

// readGroup is reads that share round trips. Groups are recycled with their
// buffers, so that a get need not allocate.
type readGroup struct {
	reads   []read
	pending []*read
	pieces  []transport.Piece
}

var readGroups = sync.Pool{New: func() any { return new(readGroup) }}

func newReadGroup(size int) *readGroup {
	g := readGroups.Get().(*readGroup)
	g.reads = slices.Grow(g.reads[:0], size)[:size]
	return g
}

func (g *readGroup) recycle() {
	for i := range g.reads {
		r := &g.reads[i]
		r.readRequest, r.readResult = readRequest{}, readResult{}
		r.get.Key = ""
		clear(r.spans[:cap(r.spans)])
		r.lookup.Forget()
	}
	readGroups.Put(g)
}

// fail ends the reads that have no result yet.
func (g *readGroup) fail(err error) {
	for i := range g.reads {
		if r := &g.reads[i]; !r.done {
			r.fail(err)
		}
	}
}

// read gives every read of the group its result. Its error is one that cut the group short.
func (c *Client) read(ctx context.Context, g *readGroup) error {
	err := c.retry(ctx, func(routes *routes) error {
		g.pending = g.pending[:0]
		for i := range g.reads {
			if r := &g.reads[i]; !r.done {
				r.partition, g.pending = routes.partitionOf(r.key), append(g.pending, r)
				r.mustAsk = r.plan.Hold > 0 || r.plan.RequireNonEvictable && routes.refusesArrays(r.key)
			}
		}
		if len(g.pending) != 1 {
			return readEverywhere(ctx, routes, g.pending)
		}
		// Unlike fanOut, this allocates nothing.
		return routes.onPrimary(ctx, g.pending[0].partition, func(s *nodeconn.Session) error { return readFrom(ctx, s, g.pending, &g.pieces) })
	})
	if err != nil {
		g.fail(err)
	}
	return err
}

func readEverywhere(ctx context.Context, routes *routes, reads []*read) error {
	return fanOut(ctx, routes, reads, func(r *read) int { return r.partition }, func(s *nodeconn.Session, reads []*read) error {
		return readFrom(ctx, s, reads, new([]transport.Piece))
	})
}
