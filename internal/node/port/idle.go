package port

import "google.golang.org/grpc/mem"

// idleBufferSize is how much a connection reads first, when it may have to wait.
const idleBufferSize = 4 << 10

// grpcConn is a connection that holds none of gRPC's large read buffers while it is idle. Those would be most of an idle
// session's memory. gRPC sees to that by itself only for a bare socket.
type grpcConn struct {
	*peeked
	// busy is whether the latest read has filled its buffer, so that more bytes are likely to be there.
	busy       bool
	idleBuffer [idleBufferSize]byte
}

// ReadOnReady is what gRPC calls instead of Read, if a connection has it. It returns n bytes in a buffer of size bytes from
// pool, which gRPC puts back. After an error there is no buffer, unless n is above 0.
func (c *grpcConn) ReadOnReady(size int, pool mem.BufferPool) (buffer *[]byte, n int, err error) {
	room := size
	if c.busy {
		buffer = pool.Get(size)
		n, err = c.Read((*buffer)[:size])
	} else {
		room = min(size, idleBufferSize)
		n, err = c.Read(c.idleBuffer[:room])
		buffer = pool.Get(size)
		copy(*buffer, c.idleBuffer[:n])
	}
	c.busy = n == room
	if n == 0 && err != nil {
		pool.Put(buffer)
		return nil, 0, err
	}
	return buffer, n, err
}
