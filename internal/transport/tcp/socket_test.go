package tcp

import (
	"cmp"
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// spinningSocket returns a socket whose reads try so many times before they sleep, and its peer. Each read that is about to
// sleep sends the socket's low-water mark on marks.
func spinningSocket(t *testing.T, tries int) (s, peer *Socket, marks chan int) {
	near, far := streamPair(t, listen(t))
	s, marks = near.Socket, make(chan int, 100)
	must(t, s.takeOver(time.Hour))
	must(t, s.SetReadDeadline(time.Now().Add(time.Minute)))
	s.reading.spin = func(ready func() bool) bool {
		for range tries {
			if ready() {
				return true
			}
		}
		mark, _ := unix.GetsockoptInt(int(s.reading.fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT) // 0 fails the test
		marks <- mark
		return false
	}
	return s, far.Socket, marks
}

func TestOnlyASpinMutesTheSocketAndOneByteStillEndsTheSleepAfterIt(t *testing.T) {
	readers := map[string]func(*Socket) error{
		"read": func(s *Socket) error {
			_, err := s.Read(make([]byte, 10))
			return err
		},
		"loop": func(s *Socket) error {
			errHasRead := errors.New("a byte has come")
			err := s.readLoop(func() error {
				_, err := s.Read(make([]byte, 10))
				if errors.Is(err, errNothingYet) {
					return nil
				}
				return cmp.Or(err, errHasRead)
			})
			if errors.Is(err, errHasRead) {
				return nil
			}
			return err
		},
	}
	for name, read := range readers {
		for tries, want := range map[int]int{missesToMute - 1: 1, missesToMute: mutedBelow} {
			s, peer, marks := spinningSocket(t, tries)
			ended := make(chan error)
			go func() { ended <- read(s) }()
			if mark := <-marks; mark != want {
				t.Errorf("%s: after %d tries the low-water mark is %d, want %d", name, tries, mark, want)
			}
			time.Sleep(10 * time.Millisecond) // so that the byte mostly finds the reader asleep
			_, err := peer.Write([]byte{1})
			must(t, errors.Join(err, <-ended))
		}
	}
}
