package shm

import (
	"errors"
	"io"
	"os"
	"sync/atomic"
	"testing"
	"time"
)

func openDoorbell(t *testing.T) doorbell {
	b, err := newDoorbell()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = b.Close() })
	if err := b.SetReadDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	return b
}

// Two listeners pass one turn back and forth, so a single ring that is lost stops both.
func TestNoRingIsLostThoughTheCounterIsNeverRead(t *testing.T) {
	const turns = 20_000
	bells := []doorbell{openDoorbell(t), openDoorbell(t)}
	var turn atomic.Int64
	ended := make(chan error)
	for player, bell := range bells {
		go func() {
			ended <- bell.listen(func() error {
				now := turn.Load()
				if now%2 != int64(player) {
					return nil
				}
				turn.Add(1)
				bells[1-player].ring()
				if now >= turns {
					return io.EOF
				}
				return nil
			})
		}()
	}
	for range bells {
		if err := <-ended; !errors.Is(err, io.EOF) {
			t.Errorf("at turn %d: %v", turn.Load(), err)
		}
	}
}

func TestClosingADoorbellEndsItsListener(t *testing.T) {
	bell, ended := openDoorbell(t), make(chan error)
	listening := make(chan struct{})
	go func() {
		ended <- bell.listen(func() error {
			close(listening)
			return nil
		})
	}()
	<-listening
	if err := bell.Close(); err != nil {
		t.Fatal(err)
	}
	if err := <-ended; err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the listener has ended with %v", err)
	}
}
