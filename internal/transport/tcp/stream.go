package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
)

const (
	// FirstByte starts each connection of this path, inside any TLS. It tells them from the port's other protocols.
	FirstByte = 3

	// slots is large because a slot costs nothing while it is free, and over a network many calls are in flight.
	slots = 256
	// frameSize leaves room for 256 KiB of values.
	frameSize  = 264 << 10
	headerSize = 8
)

// The kinds of connection, and the node's answers to a hello.
const (
	forFrames, forBulk = 1, 2
	accepted, refused  = 1, 2
)

// kind is what a message is. The package comment says how they follow each other.
type kind uint16

const (
	kindFrame kind = iota + 1
	kindPayload
	kindZeroCopyPayload
	kindReceipt
)

var (
	errGarbage = errors.New("garbage on a tcp connection")
	errRefused = errors.New("the node refused the connection")
)

// Stream is a new connection to or from a node's port.
type Stream struct {
	Socket *Socket
	// Inner carries the path's bytes. It is TLS over Socket if Encrypted is set, and otherwise reads and writes Socket.
	Inner     net.Conn
	Encrypted bool
}

// stream is a connection that this path has taken over.
type stream struct {
	Stream
	in parser
	// sealed is the buffer that seal returned last.
	sealed []byte
}

// takeOver is for a connection whose hello has been read. bufferSize is how many bytes it reads at first.
func takeOver(s Stream, bufferSize int, timeout time.Duration) (*stream, error) {
	if !s.Encrypted {
		s.Inner = s.Socket // Any wrapper has only put back a byte of the hello, and would cost each read some cache misses.
	}
	return &stream{Stream: s, in: parser{from: s.Inner, buffer: make([]byte, bufferSize)}}, s.Socket.takeOver(timeout)
}

// sayHello asks the node to attach a connection to a session. ctx limits the wait for its answer.
func sayHello(ctx context.Context, s Stream, purpose byte, secret transport.Secret) error {
	stop := context.AfterFunc(ctx, func() { _ = s.Socket.Close() })
	answer := make([]byte, 1)
	_, err := s.Inner.Write(append([]byte{FirstByte, purpose}, secret[:]...))
	if err == nil {
		_, err = io.ReadFull(s.Inner, answer)
	}
	if closed := !stop(); closed {
		return ctx.Err()
	}
	if err == nil && answer[0] != accepted {
		return errRefused
	}
	return err
}

// Hello is a client's request to attach a connection to its session.
type Hello struct {
	Secret transport.Secret
	// ForBulk is set for a bulk connection, which goes to the session's [Link.ServeBulk]. Any other goes to [NewLink].
	ForBulk bool
	stream  Stream
}

// ReadHello reads the hello of a new connection, from its first byte on. The caller has set the socket's deadline.
func ReadHello(s Stream) (*Hello, error) {
	var text [2 + len(transport.Secret{})]byte
	if _, err := io.ReadFull(s.Inner, text[:]); err != nil {
		return nil, err
	}
	if text[0] != FirstByte || text[1] != forFrames && text[1] != forBulk {
		return nil, errGarbage
	}
	return &Hello{Secret: transport.Secret(text[2:]), ForBulk: text[1] == forBulk, stream: s}, nil
}

// Refuse tells the client that the connection is not attached. The caller then closes it.
func (h *Hello) Refuse() { _, _ = h.stream.Inner.Write([]byte{refused}) }

// accept tells the client that the connection is attached, and takes it over.
func (h *Hello) accept(bufferSize int, timeout time.Duration) (*stream, error) {
	if _, err := h.stream.Inner.Write([]byte{accepted}); err != nil {
		return nil, err
	}
	return takeOver(h.stream, bufferSize, timeout)
}

// seal returns the bytes to send for p: its TLS records, or p itself. They are valid until the next call.
func (s *stream) seal(p []byte) ([]byte, error) {
	if !s.Encrypted {
		return p, nil
	}
	_, err := s.Inner.Write(p)
	s.sealed = s.Socket.takeSealed(s.sealed)
	return s.sealed, err
}

// sealedAtOnce is small enough for the records to stay in the CPU's cache, and large enough to save system calls.
const sealedAtOnce = 128 << 10

// write sends a body between a prefix and a suffix, and waits until the kernel has them. Without TLS it copies none beforehand.
func (s *stream) write(prefix, body, suffix []byte) error {
	if !s.Encrypted {
		return s.Socket.writeAll(prefix, body, suffix)
	}
	_, err := s.Inner.Write(prefix)
	for ; err == nil && len(body) > sealedAtOnce; body = body[sealedAtOnce:] {
		err = s.writeSealed(body[:sealedAtOnce])
	}
	if err == nil {
		_, err = s.Inner.Write(body)
	}
	if err != nil {
		return err
	}
	return s.writeSealed(suffix)
}

// writeSealed sends the records of p, after any that TLS has made before.
func (s *stream) writeSealed(p []byte) error {
	records, err := s.seal(p)
	if err != nil {
		return err
	}
	err = s.Socket.writeAll(records)
	s.sealed = emptied(s.sealed)
	return err
}

// peerGone turns an error of the socket into one of the path.
func peerGone(err error) error {
	if err == nil || errors.Is(err, errGarbage) {
		return err
	}
	return fmt.Errorf("%w: %w", transport.ErrPeerGone, err)
}

// header starts each message.
type header struct {
	kind         kind
	slot, length int
}

func (h header) appendTo(b []byte) []byte {
	b = binary.LittleEndian.AppendUint16(b, uint16(h.kind))
	b = binary.LittleEndian.AppendUint16(b, uint16(h.slot))
	return binary.LittleEndian.AppendUint32(b, uint32(h.length))
}

func decodeHeader(b []byte) header {
	le := binary.LittleEndian
	return header{kind(le.Uint16(b)), int(le.Uint16(b[2:])), int(le.Uint32(b[4:]))}
}

// appendFrame appends a whole message.
func appendFrame(b []byte, slot int, frame []byte) []byte {
	return append(header{kindFrame, slot, len(frame)}.appendTo(b), frame...)
}

// parser reads messages, and accepts any bytes. If a read fails, peekHeader and frame have consumed nothing, so after
// a timeout they can be called again.
type parser struct {
	from io.Reader
	// buffer[start:end] has been read and not consumed. The buffer grows to hold the longest frame so far.
	buffer     []byte
	start, end int
}

// fill reads until n bytes are buffered, and takes whatever else has arrived and fits.
func (p *parser) fill(n int) error {
	for p.end-p.start < n {
		if p.start == p.end || len(p.buffer)-p.start < n {
			unread := p.buffer[p.start:p.end]
			if len(p.buffer) < n {
				p.buffer = make([]byte, min(2*n, headerSize+frameSize))
			}
			p.start, p.end = 0, copy(p.buffer, unread)
		}
		read, err := p.from.Read(p.buffer[p.end:])
		p.end += read
		if err != nil && read == 0 {
			return err
		}
	}
	return nil
}

// peekHeader returns the next message's header, once its slot and length have been checked.
func (p *parser) peekHeader() (header, error) {
	if err := p.fill(headerSize); err != nil {
		return header{}, err
	}
	h := decodeHeader(p.buffer[p.start:])
	var limit int
	switch h.kind {
	case kindFrame:
		limit = frameSize
	case kindPayload, kindZeroCopyPayload:
		limit = transport.MaxBulkSize
	case kindReceipt:
	default:
		return header{}, errGarbage
	}
	if h.slot >= slots || h.length > limit {
		return header{}, errGarbage
	}
	return h, nil
}

// frame consumes a message that must be a frame. The frame is valid until the parser's next call.
func (p *parser) frame() (slot int, frame []byte, err error) {
	h, err := p.peekHeader()
	if err == nil && h.kind != kindFrame {
		err = errGarbage
	}
	if err == nil {
		err = p.fill(headerSize + h.length)
	}
	if err != nil {
		return 0, nil, err
	}
	p.start += headerSize + h.length
	return h.slot, p.buffer[p.start-h.length : p.start : p.start], nil
}

// hasMessage reports whether a whole message is buffered, so that frame will not read.
func (p *parser) hasMessage() bool {
	unread := p.buffer[p.start:p.end]
	return len(unread) >= headerSize && len(unread)-headerSize >= decodeHeader(unread).length
}

// begin consumes the header of a message that must be of this kind, and returns the length of its body.
func (p *parser) begin(want kind) (length int, err error) {
	h, err := p.peekHeader()
	if err != nil {
		return 0, err
	} else if h.kind != want {
		return 0, errGarbage
	}
	p.start += headerSize
	return h.length, nil
}

// Read consumes bytes of a body. Apart from any that came with its header, they go straight from the socket to into.
func (p *parser) Read(into []byte) (int, error) {
	if p.start == p.end {
		return p.from.Read(into)
	}
	n := copy(into, p.buffer[p.start:p.end])
	p.start += n
	return n, nil
}

// replyBuffers lets the node's idle connections do without a buffer for a whole frame.
var replyBuffers = sync.Pool{New: func() any { return new([frameSize]byte) }}
