package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/remotedram/remotedram/internal/testutil/history"
)

// keepLedger starts or resumes the ledger. Its report is its counts, and then this process's goroutines, descriptors and live heap.
func (a *actor) keepLedger(seed uint64) {
	if a.ledger == nil {
		a.ledger = history.NewLedger(a.Client, seed)
	}
	running, stop := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- a.ledger.Run(running) }()
	a.report = func() (string, error) {
		stop()
		if err := <-done; err != nil {
			return err.Error(), nil
		}
		time.Sleep(time.Second) // for what ends in the background
		// The second collection empties the pools.
		runtime.GC()
		runtime.GC()
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		descriptors, err := os.ReadDir("/proc/self/fd")
		return fmt.Sprint(a.ledger.Reads, a.ledger.Writes, a.ledger.Bytes, runtime.NumGoroutine(), len(descriptors), memory.HeapAlloc), err
	}
}
