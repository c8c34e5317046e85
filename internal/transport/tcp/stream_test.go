package tcp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
)

// script is a reader that delivers data in pieces. Each byte of cuts is the length of a piece, or 0 for a timeout.
type script struct{ data, cuts []byte }

func (s *script) Read(p []byte) (int, error) {
	if len(s.cuts) > 0 {
		cut := int(s.cuts[0])
		s.cuts = s.cuts[1:]
		if cut == 0 {
			return 0, os.ErrDeadlineExceeded
		}
		p = p[:min(len(p), cut)]
	}
	if len(s.data) == 0 {
		return 0, io.EOF
	}
	n := copy(p, s.data)
	s.data = s.data[n:]
	return n, nil
}

func message(k kind, slot int, body string) []byte {
	return append(header{k, slot, len(body)}.appendTo(nil), body...)
}

// addSeeds adds what a client and a node may send, and some of what they may not.
func addSeeds(f *testing.F) {
	frame, long := message(kindFrame, 0, "frame"), string(bytes.Repeat([]byte("long "), 1000))
	for _, data := range [][]byte{
		nil,
		slices.Concat(frame, message(kindFrame, slots-1, long), message(kindFrame, 1, ""), frame[:10]),
		slices.Concat(frame, message(kindPayload, 0, long), frame, message(kindPayload, 0, ""), message(kindReceipt, 0, "")),
		slices.Concat(message(kindPayload, 0, "payload"), frame),
		slices.Concat(message(kindFrame, slots-1, "reply"), message(kindFrame, slots-1, "again")),
		slices.Concat(message(kindZeroCopyPayload, 0, "payload"), frame),
		slices.Concat(message(kindPayload, 0, long), frame),
		slices.Concat(frame, frame, message(kindFrame, slots, "no such slot")),
		message(kindReceipt, 0, "a body"),
		message(kindReceipt+1, 0, ""),
		header{kindFrame, 0, frameSize + 1}.appendTo(nil),
		header{kindPayload, 0, transport.MaxBulkSize + 1}.appendTo(nil),
	} {
		f.Add(data, []byte(nil))
		f.Add(data, bytes.Repeat([]byte{1, 0}, 40))
		f.Add(data, []byte{7, 0, 0, 9, 200, 0, 3, 255, 0})
	}
}

// nextMessage parses one message, and returns it encoded again. It repeats the calls that time out.
func nextMessage(p *parser) ([]byte, error) {
	h, err := p.peekHeader()
	for errors.Is(err, os.ErrDeadlineExceeded) {
		h, err = p.peekHeader()
	}
	if err != nil {
		return nil, err
	}
	if h.kind == kindFrame {
		slot, frame, err := p.frame()
		for errors.Is(err, os.ErrDeadlineExceeded) {
			slot, frame, err = p.frame()
		}
		return appendFrame(nil, slot, frame), err
	}
	length, err := p.begin(h.kind)
	if err != nil {
		return nil, err
	}
	body := make([]byte, length)
	for rest := body; len(rest) > 0; {
		n, err := p.Read(rest)
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, err
		}
		rest = rest[n:]
	}
	return append(h.appendTo(nil), body...), nil
}

// wantedMessage is what nextMessage must return for the start of data.
func wantedMessage(data []byte) ([]byte, error) {
	if len(data) < headerSize {
		return nil, io.EOF
	}
	h := decodeHeader(data)
	limits := map[kind]int{kindFrame: frameSize, kindPayload: transport.MaxBulkSize, kindZeroCopyPayload: transport.MaxBulkSize, kindReceipt: 0}
	limit, known := limits[h.kind]
	switch {
	case !known || h.length > limit || h.slot >= slots:
		return nil, errGarbage
	case len(data) < headerSize+h.length:
		return nil, io.EOF
	default:
		return data[:headerSize+h.length], nil
	}
}

// FuzzParser checks that the parser finds the same messages in any bytes, however they are cut and delayed.
func FuzzParser(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, data, cuts []byte) {
		p := &parser{from: &script{data, cuts}, buffer: make([]byte, 2*headerSize)}
		for {
			want, wantErr := wantedMessage(data)
			if p.hasMessage() && errors.Is(wantErr, io.EOF) {
				t.Fatalf("%x passes for a whole message", data)
			}
			got, err := nextMessage(p)
			if !errors.Is(err, wantErr) || err == nil && !bytes.Equal(got, want) {
				t.Fatalf("got %.40x and %v, want %.40x and %v", got, err, want, wantErr)
			}
			if len(p.buffer) > headerSize+frameSize {
				t.Fatalf("the buffer has grown to %d bytes", len(p.buffer))
			}
			if err != nil {
				return
			}
			data = data[len(want):]
		}
	})
}

// scriptedConn stands in for TLS. It reads from a script, and drops what is written.
type scriptedConn struct {
	net.Conn
	from io.Reader
	// peer is the other end of the real socket, on which a reader may sleep after a timeout.
	peer net.Conn
}

func (c scriptedConn) Read(p []byte) (int, error) {
	n, err := c.from.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		_, _ = c.peer.Write([]byte{0}) // It fails only once the reader has closed its end.
	}
	return n, err
}

func (scriptedConn) Write(p []byte) (int, error) { return len(p), nil }

// scripted returns a stream whose peer sends start, and then data as a script does.
func scripted(t *testing.T, listener net.Listener, start, data, cuts []byte) Stream {
	s, peer := streamPair(t, listener)
	s.Inner, s.Encrypted = scriptedConn{peer: peer.Inner, from: io.MultiReader(bytes.NewReader(start), &script{data, cuts})}, true
	return s
}

// FuzzNodeEnd sends any bytes on both kinds of connection. The node must come to an end of each.
func FuzzNodeEnd(f *testing.F) {
	addSeeds(f)
	listener := listen(f)
	f.Fuzz(func(t *testing.T, data, cuts []byte) {
		err := NewLink(&Hello{stream: scripted(t, listener, nil, data, cuts)}, LinkConfig{}).Serve(t.Context(), echo{})
		if !errors.Is(err, transport.ErrPeerGone) && !errors.Is(err, errGarbage) {
			t.Fatalf("the link has ended with %v", err)
		}

		client, node := streamPair(t, listener)
		link, served := NewLink(&Hello{stream: node}, LinkConfig{}), make(chan error)
		go func() { served <- link.Serve(t.Context(), echo{}) }()
		_, err = client.Inner.Read(make([]byte, 1))
		must(t, err)
		link.ServeBulk(&Hello{ForBulk: true, stream: scripted(t, listener, nil, data, cuts)})
		must(t, client.Socket.Close())
		if err := <-served; !errors.Is(err, transport.ErrPeerGone) && !errors.Is(err, errGarbage) {
			t.Fatalf("after a bulk connection the link has ended with %v", err)
		}
	})
}

// FuzzClientEnd answers a call of each kind with any bytes. A call that succeeds must have had a proper answer, and none
// may write past its buffer.
func FuzzClientEnd(f *testing.F) {
	addSeeds(f)
	listener := listen(f)
	f.Fuzz(func(t *testing.T, data, cuts []byte) {
		dial := func() *Conn {
			conn, err := Dial(t.Context(), func(context.Context) (Stream, error) {
				return scripted(t, listener, []byte{accepted}, data, cuts), nil
			}, transport.Secret{}, time.Hour)
			must(t, err)
			return conn
		}
		encode := func(b []byte) []byte { return append(b, "request"...) }
		var reply []byte
		decode := func(b []byte) error {
			reply = bytes.Clone(b)
			return nil
		}

		caller := transport.NewCaller(dial())
		defer caller.Close()
		// A lone caller has the last slot.
		_, err := caller.Call(t.Context(), encode, decode)
		if err == nil && !bytes.HasPrefix(data, appendFrame(nil, slots-1, reply)) {
			t.Fatalf("the reply is %.40x", reply)
		}

		conn, buffer := dial(), make([]byte, 200)
		defer conn.Close()
		defer conn.ShutDown()
		payload := &transport.BulkPayload{Bytes: buffer[:100]}
		_, err = conn.CallBulk(t.Context(), payload, encode, decode)
		if err == nil && (!bytes.Contains(data, reply) || !bytes.HasPrefix(data[headerSize:], payload.Bytes[:payload.Received])) {
			t.Fatalf("the reply is %.40x, and the payload %+v", reply, payload)
		}
		if !bytes.Equal(buffer[100:], make([]byte, 100)) {
			t.Fatal("a payload has overrun its buffer")
		}
	})
}
