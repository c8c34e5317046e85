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

// destination is where a read puts its bytes: nowhere, in a new slice, in the caller's buffer, or in the caller's parts.
type destination uint8

const (
	intoNothing destination = iota
	intoNew
	intoDst
	intoParts
)

// readRequest is what the user has asked for.
type readRequest struct {
	key     string
	options request.ReadOptions
	into    destination
	memory  kvstore.MemoryType
	dst     []byte
	parts   []kvstore.Part
	// asStored marks a read of [storedKeys], which is not checked. forView marks one that refuses a striped value.
	asStored, forView bool
	// skipsMeta allows a result without the meta.
	skipsMeta bool
}

// readResult is what the user gets.
type readResult struct {
	value []byte
	info  kvstore.Info
	err   error
}

// read is one key's get, whichever way its bytes come. One goroutine uses it at a time.
type read struct {
	readRequest
	readResult
	// done is whether the result is final, and oneSided is whether it was reached without a request.
	done, oneSided bool
	partition      int
	// mustAsk is set if the read's options need the node's CPU, so that it cannot be one-sided.
	mustAsk bool
	// devices has the device of dst, or of each part.
	devices nodeconn.Devices
	// spans pairs the buffers to fill with their offsets in the value. It does not say yet where the value is.
	spans []nodeconn.Extent
	// get is the request, if the read needs one. It is a field so that it needs no allocation.
	get request.Get
	// lookup is the one-sided search for the key, and step is what that needs next.
	lookup lookup.Lookup
	step   lookup.Step
}

// start prepares a recycled read for the request that it has been given. If that is not valid, the read is done at once.
func (r *read) start(dialer *nodeconn.Dialer) {
	r.done, r.oneSided = false, false
	// Only such reads can fail the check, so the others skip the call.
	if (len(r.key) > kvstore.MaxKeySize || r.options.Hold != 0) && !r.asStored {
		if err := request.CheckRead(r.key, &r.options); err != nil {
			r.fail(err)
		}
	}
	var err error
	if r.into == intoDst {
		r.devices, err = dialer.LocateAll(r.memory, 1, func(int) []byte { return r.dst })
	} else {
		r.devices, err = dialer.LocateAll(r.memory, len(r.parts), func(i int) []byte { return r.parts[i].Buf })
	}
	if err != nil {
		r.fail(err)
	}
}

// fail gives the read an error as its final result.
func (r *read) fail(err error) {
	r.readResult, r.done = readResult{err: err}, true
	r.clearParts()
}

// clearParts reports every part as empty, which is what a failed read leaves.
func (r *read) clearParts() {
	for i := range r.parts {
		r.parts[i].N = 0
	}
}

// resolve applies the read's options to the value that info describes. It sets the result that the read will have, and
// the spans that must be filled first. It is called again if the value turns out to have changed.
func (r *read) resolve(info kvstore.Info) {
	// This runs for every get, where the two extra copies of an Info that [nodeconn.CloneInfo] makes are measurable.
	r.info = info
	r.info.Meta = nil
	if !r.skipsMeta {
		r.info.Meta = append(r.info.Meta, info.Meta...)
	}
	r.value, r.err, r.spans = nil, nil, r.spans[:0]
	if r.into == intoParts {
		r.err = r.resolveParts()
		if r.err != nil {
			r.spans = r.spans[:0]
			r.clearParts()
		}
		return
	}
	offset, length, err := r.options.Select(info.Size, info.Generation)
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

// resolveParts is resolve for a read into parts. It checks the conditions first, which apply even if there are no parts.
func (r *read) resolveParts() error {
	options := r.optionsWithRange(0, 0)
	if _, _, err := options.Select(r.info.Size, r.info.Generation); err != nil {
		return err
	}
	for i := range r.parts {
		part := &r.parts[i]
		options.Offset, options.Length = part.Offset, int64(len(part.Buf))
		offset, length, err := options.Select(r.info.Size, r.info.Generation)
		if err != nil {
			return err
		}
		part.N = int(length)
		r.addSpan(offset, part.Buf[:length], i)
	}
	return nil
}

// optionsWithRange returns the read's options with another range.
func (r *read) optionsWithRange(offset, length int64) request.ReadOptions {
	options := r.options
	options.Extent, options.Offset, options.Length = request.ExtentRange, offset, length
	return options
}

// addSpan adds a buffer to fill from an offset of the value. part is the index of its device.
func (r *read) addSpan(offset int64, buf []byte, part int) {
	if len(buf) > 0 {
		r.spans = append(r.spans, nodeconn.Extent{Offset: uint64(offset), Buf: buf, Device: r.devices.Of(part)})
	}
}

// fill copies the spans out of data, which is the value from offset on, and reports whether data had them all. If a copy
// to a device fails, that error becomes the read's result.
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

// request returns the read as a request to the node, with a new handle in case the node pins the value. A read into
// parts asks for the one range that covers them all, and resolve then checks each part.
func (r *read) request(s *nodeconn.Session) *request.Get {
	req := &r.get
	*req = request.Get{Key: r.key, Options: r.options, Want: request.WantBytes, Handle: s.NewHandle(), MaxBytes: math.MaxInt64}
	// Bytes in a reply arrive on the host, so a device that cannot copy them needs a pin however short they are.
	if r.devices.CanCopy() {
		req.Inline = uint64(s.Inline)
	}
	switch r.into {
	case intoNothing:
		req.Want = request.WantInfo
	case intoDst:
		req.MaxBytes = uint64(len(r.dst))
	case intoParts:
		req.Options = r.optionsWithRange(coveringRange(r.parts))
		req.Options.Clamp = true
	}
	return req
}

// readGroup is the reads of one call that share their round trips. Groups are recycled with their buffers, so that a get
// need not allocate.
type readGroup struct {
	reads []read
	// pending and pieces are scratch space: the reads that are not done, and the memory to read in one round trip.
	pending []*read
	pieces  []transport.Piece
}

var readGroups = sync.Pool{New: func() any { return new(readGroup) }}

// newReadGroup returns a group of size reads, each of which the caller must start.
func newReadGroup(size int) *readGroup {
	g := readGroups.Get().(*readGroup)
	g.reads = slices.Grow(g.reads[:0], size)[:size]
	return g
}

// recycle returns the group to its pool, without any pointer to the user's keys and buffers.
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

// run gives every read of the group its result. It returns the error that cut the group short, if any.
func (g *readGroup) run(ctx context.Context, rt *router) error {
	err := rt.withRoutes(ctx, func(routes *routes) error {
		g.pending = g.pending[:0]
		for i := range g.reads {
			if r := &g.reads[i]; !r.done {
				r.partition = routes.partitionOf(r.key)
				r.mustAsk = r.options.Hold > 0 || r.options.RequireNonEvictable && routes.refusesArrays(r.key)
				g.pending = append(g.pending, r)
			}
		}
		if len(g.pending) == 1 || len(g.pending) > 1 && routes.onOneNode {
			// Unlike fanOut, this allocates nothing.
			readAll := func(s *nodeconn.Session) error { return readFrom(ctx, s, g.pending, &g.pieces) }
			return routes.onPrimary(ctx, g.pending[0].partition, readAll)
		}
		return fanOut(ctx, routes, g.pending, func(r *read) int { return r.partition }, func(s *nodeconn.Session, reads []*read) error {
			return readFrom(ctx, s, reads, new([]transport.Piece))
		})
	})
	if err != nil {
		g.fail(err)
	}
	return err
}
