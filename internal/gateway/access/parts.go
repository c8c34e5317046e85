package access

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
)

// PartSize limits the bytes of a value in one response.
const PartSize = stable.PartSize

// PartPool is a pool of buffers, as gRPC's package mem defines one. Each buffer fits a part and the other fields of its message.
// Unlike gRPC's own pool, it does not clear them.
type PartPool struct{ pool sync.Pool }

const partBufferSize = PartSize + 8<<10

// Parts is the pool that all services share.
var Parts PartPool

// Get returns a buffer of some length, with any contents.
func (p *PartPool) Get(length int) *[]byte {
	buffer, _ := p.pool.Get().(*[]byte)
	if buffer == nil || cap(*buffer) < length {
		buffer = new(make([]byte, max(length, partBufferSize)))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

// Put takes a buffer back.
func (p *PartPool) Put(buffer *[]byte) { p.pool.Put(buffer) }

// ReadInParts passes the bytes that opts select to send, in order, in at least one part. send must return each part to [Parts].
// If the value cannot be read at all, send is not called, and the results are those of [client.Client.Get].
//
// It first tries to get all the bytes into one part. For more it opens a reader, which pins one generation until all parts
// have been sent.
func (a Cluster) ReadInParts(ctx context.Context, c *client.Client, key string, opts []kvstore.ReadOption,
	send func(info kvstore.Info, part *[]byte) error,
) (kvstore.Info, error) {
	part := Parts.Get(PartSize)
	n, info, err := c.GetInto(ctx, key, *part, opts...)
	if err == nil {
		*part = (*part)[:n]
		return info, send(info, part)
	}
	Parts.Put(part)
	if !errors.Is(err, io.ErrShortBuffer) {
		return info, err
	}
	reader, info, err := a.Open(ctx, c, key, opts)
	if err != nil {
		return info, err
	}
	defer reader.Close()
	return info, SendParts(reader, reader.Size(), func(part *[]byte) error { return send(info, part) })
}

// Open opens a reader, and charges what that pins to the caller.
func (a Cluster) Open(ctx context.Context, c *client.Client, key string, opts []kvstore.ReadOption) (*client.Reader, kvstore.Info, error) {
	reader, info, err := c.NewReader(ctx, key, opts...)
	if err == nil {
		a.Callers.ReportUsage(ctx, reader.Size())
	}
	return reader, info, err
}

// SendParts passes the next size bytes of source to send, in at least one part. send must return each part to [Parts].
func SendParts(source io.Reader, size int64, send func(part *[]byte) error) error {
	for first := true; first || size > 0; first = false {
		part := Parts.Get(int(min(size, PartSize)))
		size -= int64(len(*part))
		if _, err := io.ReadFull(source, *part); err != nil {
			Parts.Put(part)
			return err
		}
		if err := send(part); err != nil {
			return err
		}
	}
	return nil
}
