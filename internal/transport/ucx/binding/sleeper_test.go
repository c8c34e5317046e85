//go:build ucx

package binding

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

func TestASleeperWatchesItsDescriptorOnlyDuringASleep(t *testing.T) {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	defer writer.Close()
	s, err := newSleeper(int(reader.Fd()))
	if err != nil {
		t.Fatal(err)
	}
	defer s.close()
	// sleepThrough checks that a sleep lasts until an action, and no longer.
	sleepThrough := func(action func()) {
		s.prepare()
		woken := make(chan struct{})
		go func() {
			s.sleep()
			close(woken)
		}()
		select {
		case <-woken:
			t.Fatal("a sleep has ended for no reason")
		case <-time.After(20 * time.Millisecond):
		}
		action()
		select {
		case <-woken:
		case <-time.After(time.Minute):
			t.Fatal("a sleep has not ended")
		}
	}
	sleepThrough(s.interrupt)
	sleepThrough(func() { _, _ = writer.WriteString("event") })
	if transport.Poll(uintptr(s.epoll), unix.POLLIN) {
		t.Error("Go's poller sees an event between two sleeps")
	}
	// An event that came before a sleep ends it too.
	s.prepare()
	s.sleep()
}
