package port

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"testing/synctest"
)

// countingPool counts the buffers that have not been put back.
type countingPool struct{ taken int }

func (p *countingPool) Get(size int) *[]byte { p.taken++; return new(make([]byte, size)) }
func (p *countingPool) Put(*[]byte)          { p.taken-- }

func TestAnIdleConnectionHoldsNoBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		conn, pool := &grpcConn{peeked: &peeked{Conn: near, whole: near}}, new(countingPool)
		var sent, received []byte
		var readErr error
		go func() {
			for readErr == nil {
				var buffer *[]byte
				var n int
				buffer, n, readErr = conn.ReadOnReady(64<<10, pool)
				if buffer != nil {
					received = append(received, (*buffer)[:n]...)
					pool.Put(buffer)
				}
			}
		}()
		random := rand.NewChaCha8([32]byte{})
		for _, size := range []int{1, 100, idleBufferSize + 1, 300_000, 9} {
			message := make([]byte, size)
			_, _ = random.Read(message)
			sent = append(sent, message...)
			_, _ = far.Write(message)
			synctest.Wait()
			if pool.taken != 0 || !bytes.Equal(received, sent) {
				t.Errorf("after %d bytes more, %d buffers are held, and %d of %d bytes have arrived", size, pool.taken, len(received), len(sent))
			}
		}
		_ = far.Close()
		synctest.Wait()
		if pool.taken != 0 || !errors.Is(readErr, io.EOF) {
			t.Errorf("at the end, %d buffers are held, and the error is %v", pool.taken, readErr)
		}
	})
}
