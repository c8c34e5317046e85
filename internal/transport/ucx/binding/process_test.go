//go:build ucx

package binding

import (
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"testing"
	"time"
)

func TestGoKeepsItsSignals(t *testing.T) {
	context, err := NewContext(map[string]string{"TLS": "tcp", "NET_DEVICES": "lo"}, false)
	if err != nil {
		t.Fatal(err)
	}
	defer context.Close()

	hangUps := make(chan os.Signal, 1)
	signal.Notify(hangUps, syscall.SIGHUP)
	defer signal.Stop(hangUps)
	if err := syscall.Kill(os.Getpid(), syscall.SIGHUP); err != nil {
		t.Fatal(err)
	}
	select {
	case <-hangUps:
	case <-time.After(time.Minute):
		t.Error("SIGHUP did not arrive")
	}

	defer func() {
		if _, ok := recover().(runtime.Error); !ok {
			t.Error("a nil dereference did not panic")
		}
	}()
	t.Log(*map[int]*int{}[0])
}
