package client

import (
	"context"
	"io"
	"sync"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// stripedValue is the source of a [Reader] of a striped value. A lease keeps the pieces.
type stripedValue struct {
	client *Client
	memory kvstore.MemoryType
	found  *compound.Found
	pieces io.ReaderAt
	// stop ends the reads that are under way.
	stop context.CancelFunc

	// mu guards closed. It is held for reading during a read, so that none outlasts close.
	mu     sync.RWMutex
	closed bool
	// ahead serves Read, which is not called concurrently.
	ahead *compound.ReadAhead
}

// newStripedReader is [Client.NewReader] for a key that was compound a moment ago.
func (c *Client) newStripedReader(ctx context.Context, key string, opts []kvstore.ReadOption) (*Reader, kvstore.Info, error) {
	found, err := compound.Open(ctx, c.Stored(), key)
	if err != nil {
		return nil, kvstore.Info{}, err
	}
	options := request.NewReadOptions(opts...)
	offset, length, err := options.Select(found.Info.Size, found.Info.Generation)
	if err == nil {
		err = found.Hold(ctx, options.Hold)
	}
	if err != nil {
		found.Close()
		return nil, found.Info, err
	}
	ctx, stop := context.WithCancel(ctx)
	v := &stripedValue{client: c, memory: request.DstMemory(opts), found: found, stop: stop}
	v.pieces = found.ReaderAt(ctx, v.memory)
	v.ahead = compound.NewReadAhead(ctx, c.Stored(), found.ReaderAt(ctx, kvstore.MemoryHost), found.Layout.PieceSize, offset+length)
	return &Reader{
		inOrder: io.NewSectionReader(readerAtFunc(v.readInOrder), offset, length),
		direct:  io.NewSectionReader(v, offset, length),
		close:   v.close,
	}, found.Info, nil
}

type readerAtFunc func(p []byte, offset int64) (int, error)

func (f readerAtFunc) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func (v *stripedValue) ReadAt(p []byte, offset int64) (int, error) {
	return v.readFrom(v.pieces, p, offset)
}

// readInOrder is ReadAt with read-ahead, where that can help.
func (v *stripedValue) readInOrder(p []byte, offset int64) (int, error) {
	d, err := v.client.dialer.Locate(p, v.memory)
	if err != nil {
		return 0, err
	} else if d != nil || !v.found.Info.Striped {
		return v.ReadAt(p, offset)
	}
	return v.readFrom(v.ahead, p, offset)
}

func (v *stripedValue) readFrom(source io.ReaderAt, p []byte, offset int64) (int, error) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	if v.closed {
		return 0, kvstore.ErrClosed
	}
	return source.ReadAt(p, offset)
}

func (v *stripedValue) close() {
	v.stop()
	v.mu.Lock()
	defer v.mu.Unlock()
	v.closed = true
	v.ahead.Discard()
	v.found.Close()
}
