package loglimit

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// output is a log that a timer may write while a test reads it.
type output struct {
	mu   sync.Mutex
	text strings.Builder
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) want(t *testing.T, words string, count int) {
	t.Helper()
	o.mu.Lock()
	defer o.mu.Unlock()
	got := strings.Count(o.text.String(), words)
	if got != count {
		t.Errorf("the log has %q %d times, want %d:\n%.2000s", words, got, count, o.text.String())
	}
}

func newLogger(t *testing.T) (*slog.Logger, *Handler, *output) {
	out := new(output)
	handler := New(slog.NewTextHandler(out, nil), "node", "reason")
	t.Cleanup(handler.Flush)
	return slog.New(handler), handler, out
}

func TestRepeatsAreCountedWhenThePeriodEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, _, out := newLogger(t)
		for port := range 1000 {
			log.With("token", "ci").Warn("refused", "port", port, "reason", fmt.Errorf("port %d", port))
		}
		log.Warn("another event")
		out.want(t, "refused", burst)
		out.want(t, "another event", 1)

		time.Sleep(period)
		synctest.Wait()
		out.want(t, fmt.Sprintf(`token=ci port=999 reason="port 999" omitted=%d`, 1000-burst-1), 1)
		log.Warn("refused")
		out.want(t, "refused", burst+2)
	})
}

func TestEventsAboutDifferentSubjectsAreAllLogged(t *testing.T) {
	log, _, out := newLogger(t)
	for node := range 4096 {
		log.Info("a node joined", "node", node)
		log.With("node", node).Warn("a node is down")
	}
	out.want(t, "a node joined", 4096)
	out.want(t, "a node is down", 4096)
}

func TestEndlessKindsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, handler, out := newLogger(t)
		for node := range 2 * maxKinds {
			log.Info("a node joined", "node", node)
		}
		log.Error("the disk has failed")
		out.want(t, "a node joined", maxKinds+burst)
		out.want(t, "the disk has failed", 1)
		for i := range maxKinds {
			log.Info(fmt.Sprint("message ", i))
		}
		if kinds := len(handler.limiter.tallies); kinds > maxKinds+maxMessages+1 {
			t.Errorf("%d kinds are remembered", kinds)
		}
	})
}

func TestFlushAccountsForEveryRecord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, handler, out := newLogger(t)
		var writers sync.WaitGroup
		for range 8 {
			writers.Go(func() {
				for range 100 {
					log.Warn("again", "key", "two\nlines")
				}
			})
		}
		writers.Wait()
		handler.Flush()
		out.want(t, fmt.Sprint("omitted=", 800-burst-1), 1)
		out.want(t, "\n", burst+1)
	})
}
