package client

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

var errBadAnswer = errors.New("the node's answer does not fit the request")

// finishReads makes those of a batch's reads again that have failed because the client is out of range. It returns an error
// that should end the batch.
func (f *fallback) finishReads(ctx context.Context, reads []read) error {
	var taken []*read
	for i := range reads {
		if f.takes(reads[i].err) {
			taken = append(taken, &reads[i])
		}
	}
	if len(taken) == 0 {
		return nil
	}
	return runAll(taken, stableCallsAtOnce, func(r *read) error {
		f.read(ctx, r)
		return r.err
	}, (*read).fail)
}

// read gives one read its result.
func (f *fallback) read(ctx context.Context, r *read) {
	options := r.options
	if r.into == intoParts {
		options = r.optionsWithRange(coveringRange(r.parts))
		options.Clamp = true
	}
	req := stable.EncodeGet(r.key, &options)
	req.InfoOnly = r.into == intoNothing
	// The node checks the conditions, since only its own release knows how to compare its generations.
	r.options.MustMatch, r.options.NoneMatch = false, kvstore.Generation{}
	r.oneSided = false
	found, err := f.call(ctx, func(t *stableTry) error {
		req.Cluster = t.view.cluster
		if r.into == intoParts {
			return getParts(t, req, r)
		}
		return getRange(t, req, r)
	})
	if err != nil {
		r.fail(err)
		r.info = found
	}
}

// getRange is one try at a read that has at most one buffer. A result such as a short buffer is left in r.
func getRange(t *stableTry, req *proto.GetRequest, r *read) error {
	stream, err := t.Get(t.ctx, req)
	if err != nil {
		return err
	}
	first, err := receive(stream)
	if err != nil {
		return err
	}
	info := stable.DecodeInfo(first.GetInfo())
	// The length is checked before it is allocated.
	if info.Size < 0 || r.into == intoNew && info.Size > max(t.view.capacity(), memory.MaxSize) {
		return errBadAnswer
	}
	if r.forView && info.Striped {
		r.fail(errStripedView)
		return nil
	}
	r.resolve(info)
	if r.err != nil {
		return nil
	}
	if err := fillSpans(stream, first.GetData(), r.spans); err != nil {
		return err
	}
	_, _ = stream.Recv() // This takes the status, which spares the stream a reset. The bytes are complete whatever it says.
	return nil
}

// getParts is one try at a read into parts. Only their own bytes travel, and not the range that covers them.
func getParts(t *stableTry, req *proto.GetRequest, r *read) error {
	stream, info, err := openValue(t.ctx, t, req)
	if err != nil {
		return err
	}
	r.resolve(info)
	return readSpans(stream, req.GetRange().GetOffset(), r.spans)
}

// responses is a stream of the bytes of a value.
type responses interface {
	Recv() (*proto.GetResponse, error)
}

// receive returns a response that a stream must still have.
func receive(stream responses) (*proto.GetResponse, error) {
	response, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return nil, errBadAnswer
	}
	return response, err
}

// fillSpans fills the spans in order, from data and then from the next responses.
func fillSpans(stream responses, data []byte, spans []nodeconn.Extent) error {
	for _, span := range spans {
		for rest := span.Buf; len(rest) > 0; {
			if len(data) == 0 {
				response, err := receive(stream)
				if err != nil {
					return err
				}
				data = response.GetData()
			}
			n := min(len(rest), len(data))
			if n == 0 {
				return errBadAnswer
			}
			if err := span.Device.Fill(rest[:n], data); err != nil {
				return err
			}
			rest, data = rest[n:], data[n:]
		}
	}
	if len(data) > 0 {
		return errBadAnswer
	}
	return nil
}

// openValue has a node keep a value readable until ctx ends.
func openValue(ctx context.Context, t *stableTry, req *proto.GetRequest) (proto.Store_OpenClient, kvstore.Info, error) {
	stream, err := t.Open(ctx)
	if err != nil {
		return nil, kvstore.Info{}, err
	}
	_ = stream.Send(&proto.OpenRequest{Get: req}) // Recv reports the reason for a failure
	first, err := receive(stream)
	if err == nil && first.GetInfo().GetSize() < 0 {
		err = errBadAnswer
	}
	return stream, stable.DecodeInfo(first.GetInfo()), err
}

// rangesPerRequest keeps a request for many spans short.
const rangesPerRequest = 1000

// readSpans fills spans from an open value. start is the offset in the value at which the opened range begins.
func readSpans(stream proto.Store_OpenClient, start int64, spans []nodeconn.Extent) error {
	for some := range slices.Chunk(spans, rangesPerRequest) {
		req := new(proto.OpenRequest)
		for _, span := range some {
			req.Ranges = append(req.Ranges, &proto.ByteRange{Offset: int64(span.Offset) - start, Length: int64(len(span.Buf))})
		}
		_ = stream.Send(req) // Recv reports the reason for a failure
		if err := fillSpans(stream, nil, some); err != nil {
			return err
		}
	}
	return nil
}

// stableValue is the [io.ReaderAt] behind a Reader on the fallback. Its offsets count from the start of the range that was
// opened. If its stream is lost, it opens the same generation again on any node.
type stableValue struct {
	ctx      context.Context
	fallback *fallback
	memory   kvstore.MemoryType

	// mu guards the fields below. It is held during a read, since a stream answers one request at a time.
	mu  sync.Mutex
	req *proto.GetRequest
	// stream is nil while the value is not open. endStream ends it.
	stream    proto.Store_OpenClient
	endStream func()
	closed    bool
}

// newReader is [Client.NewReader] on the fallback.
func (f *fallback) newReader(ctx context.Context, key string, opts []kvstore.ReadOption) (*Reader, kvstore.Info, error) {
	options := request.NewReadOptions(opts...)
	if err := request.CheckRead(key, &options); err != nil {
		return nil, kvstore.Info{}, err
	}
	v := &stableValue{ctx: ctx, fallback: f, memory: request.DstMemory(opts), req: stable.EncodeGet(key, &options)}
	var info kvstore.Info
	found, err := f.call(ctx, func(t *stableTry) (err error) {
		info, err = v.open(t)
		return err
	})
	if err != nil {
		return nil, found, err
	}
	v.req.IfMatch, v.req.IfNoneMatch = new(info.Generation)[:], nil
	options.MustMatch, options.NoneMatch = false, kvstore.Generation{}
	_, length, _ := options.Select(info.Size, info.Generation) // The node has accepted the range.
	section := io.NewSectionReader(v, 0, length)
	return &Reader{inOrder: section, direct: section, close: v.close}, info, nil
}

// open starts a stream that outlasts the try. v.mu must be held, unless nobody else has v yet.
func (v *stableValue) open(t *stableTry) (kvstore.Info, error) {
	ctx, cancel := withoutDeadline(v.ctx)
	v.req.Cluster = t.view.cluster
	stream, info, err := openValue(ctx, t, v.req)
	if err != nil {
		cancel()
		return info, err
	}
	t.retain()
	context.AfterFunc(ctx, t.release)
	v.stream, v.endStream = stream, cancel
	return info, nil
}

// drop ends the stream, if there is one. v.mu must be held.
func (v *stableValue) drop() {
	if v.stream != nil {
		v.endStream()
		v.stream = nil
	}
}

func (v *stableValue) close() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.closed = true
	v.drop()
}

func (v *stableValue) ReadAt(p []byte, offset int64) (int, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	d, err := v.fallback.dialer.Locate(p, v.memory)
	switch {
	case v.closed:
		return 0, kvstore.ErrClosed
	case v.ctx.Err() != nil:
		return 0, v.ctx.Err()
	case err != nil || len(p) == 0:
		return 0, err
	}
	if err := v.read(nodeconn.Extent{Offset: uint64(offset), Buf: p, Device: d}); err != nil {
		return 0, err
	}
	return len(p), nil
}

// read fills one span, on the stream that is open or else on a new one. v.mu must be held.
func (v *stableValue) read(span nodeconn.Extent) error {
	transfer := func() error {
		err := readSpans(v.stream, 0, []nodeconn.Extent{span})
		if err != nil {
			v.drop()
		}
		return err
	}
	if v.stream != nil {
		err := transfer()
		_, isStatus := status.FromError(err)
		if err == nil || !isStatus {
			return err
		}
	}
	_, err := v.fallback.call(v.ctx, func(t *stableTry) error {
		if _, err := v.open(t); err != nil {
			return err
		}
		return transfer()
	})
	if errors.Is(err, kvstore.ErrConflict) || errors.Is(err, kvstore.ErrNotFound) {
		return errReaderLost
	}
	return err
}

// list is [Client.List] on the fallback.
func (f *fallback) list(ctx context.Context, q kvstore.Query) (kvstore.Page, error) {
	req := stable.EncodeQuery(q)
	var response *proto.ListResponse
	_, err := f.call(ctx, func(t *stableTry) (err error) {
		req.Cluster = t.view.cluster
		response, err = t.List(t.ctx, req)
		return err
	})
	return stable.DecodePage(response), err
}

// waitFineAfter is how long a node must keep a wait to show that it was serving it. A refusal comes sooner.
const waitFineAfter = time.Second

// wait is [Client.Wait] on the fallback.
func (f *fallback) wait(ctx context.Context, key string, seen kvstore.Generation) (kvstore.Info, error) {
	var response *proto.Info
	_, err := f.callLasting(ctx, waitFineAfter, func(t *stableTry) (err error) {
		response, err = t.Wait(t.ctx, &proto.WaitRequest{Cluster: t.view.cluster, Key: []byte(key), Seen: seen[:]})
		return err
	})
	return stable.DecodeInfo(response), err
}
