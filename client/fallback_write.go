package client

import (
	"context"
	"slices"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/proto"
)

// finishWrites makes those of a group's writes again that have failed because the client is out of range. Their keys must be
// distinct. It returns an error that should end the batch.
func (f *fallback) finishWrites(ctx context.Context, writes []write) error {
	var short, long []*write
	for i := range writes {
		switch w := &writes[i]; {
		case !f.takes(w.err):
		case w.size > stable.PartSize:
			long = append(long, w)
		default:
			short = append(short, w)
		}
	}
	if len(short)+len(long) == 0 {
		return nil
	}
	run := func(w *write) error {
		f.write(ctx, w)
		return w.err
	}
	failure := runAll(short, stableCallsAtOnce, run, (*write).finish)
	if failure != nil {
		for _, w := range long {
			w.finish(failure)
		}
		return failure
	}
	// Long values go one at a time, since each may need the memory that the one before has freed.
	return runAll(long, 1, run, (*write).finish)
}

// write gives one put or delete its result.
func (f *fallback) write(ctx context.Context, w *write) {
	var response *proto.WriteResponse
	_, err := f.call(ctx, func(t *stableTry) (err error) {
		if w.op == opDelete {
			response, err = sendDelete(t, w)
		} else {
			response, err = sendPut(t, w)
		}
		return err
	})
	f.unflushed.noteWrite(response.GetMapVersion())
	w.generation = stable.DecodeGeneration(response.GetGeneration())
	w.finish(err)
}

// isAccepted waits for a node's response headers, and reports whether they have come. If not, the stream's status says why.
func isAccepted(stream grpc.ClientStream) bool {
	headers, err := stream.Header()
	return err == nil && headers != nil
}

func sendDelete(t *stableTry, w *write) (*proto.WriteResponse, error) {
	stream, err := t.Delete(t.ctx)
	if err != nil {
		return nil, err
	}
	if isAccepted(stream) {
		t.committed = true
		// CloseAndRecv reports the reason for a failure.
		_ = stream.Send(&proto.DeleteRequest{Cluster: t.view.cluster, Key: []byte(w.Key), Condition: stable.EncodeCondition(&w.Options)})
	}
	return stream.CloseAndRecv()
}

func sendPut(t *stableTry, w *write) (*proto.WriteResponse, error) {
	stream, err := t.Put(t.ctx)
	if err != nil {
		return nil, err
	}
	if !isAccepted(stream) {
		return stream.CloseAndRecv()
	}
	req := stable.EncodePut(w.Key, &w.Options, int64(w.size))
	req.Cluster = t.view.cluster
	source := partSource{parts: w.parts, devices: w.devices}
	if w.parts == nil {
		source.parts = [][]byte{w.Value}
	}
	for rest := w.size; !t.committed; req = new(proto.PutRequest) {
		req.Data, err = source.next(min(rest, stable.PartSize))
		if err != nil {
			return nil, err
		}
		rest -= len(req.Data)
		req.Last, t.committed = rest == 0, rest == 0
		if stream.Send(req) != nil {
			break // CloseAndRecv reports the reason.
		}
	}
	return stream.CloseAndRecv()
}

// partSource cuts the buffers of a put into the parts that its requests carry.
type partSource struct {
	parts   [][]byte
	devices nodeconn.Devices
	// index and offset are where the next part begins.
	index, offset int
	// joined is space to reuse, for a part that is not in one buffer of the host's.
	joined []byte
}

// next returns the next size bytes, which the buffers must have. They are valid until the next call.
func (s *partSource) next(size int) ([]byte, error) {
	if size > 0 && s.devices == nil && len(s.parts[s.index])-s.offset >= size {
		s.offset += size
		return s.parts[s.index][s.offset-size : s.offset], nil
	}
	s.joined = slices.Grow(s.joined[:0], size)[:size]
	for rest := s.joined; len(rest) > 0; {
		source := s.parts[s.index][s.offset:]
		if len(source) == 0 {
			s.index, s.offset = s.index+1, 0
			continue
		}
		n := min(len(rest), len(source))
		from := deviceMemory{s.devices.Of(s.index)}
		if err := from.Drain(rest[:n], source); err != nil {
			return nil, err
		}
		rest, s.offset = rest[n:], s.offset+n
	}
	return s.joined, nil
}

// flush is flushCluster on the fallback. Any node flushes all nodes, so it does not matter which ones the writes went through.
func (f *fallback) flush(ctx context.Context, prefix string) (lastLoss uint64, _ error) {
	var response *proto.FlushResponse
	_, err := f.call(ctx, func(t *stableTry) (err error) {
		response, err = t.Flush(t.ctx, &proto.FlushRequest{Cluster: t.view.cluster, Prefix: []byte(prefix)})
		if err != nil {
			return err
		}
		return f.noteSaved(t)
	})
	return response.GetLastLossVersion(), err
}

// noteSaved tells the rollbackDetector, if there is one, how many changes the node's folder has saved by now.
func (f *fallback) noteSaved(t *stableTry) error {
	r := f.router.current.Load()
	// The node is unjudged if the cluster has shrunk to it during this try.
	if !r.rollback.watches(t.node.GetFolder()) || r.isUnjudged(t.node) {
		return nil
	}
	response, err := t.Nodes(t.ctx, &proto.NodesRequest{})
	r.rollback.noteSaved(response.GetSavedChanges())
	return err
}
