package main

import (
	"context"
	"fmt"

	"github.com/remotedram/remotedram/internal/testutil/history"
)

// keepLedger starts or resumes the ledger. Its report is its counts.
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
		return fmt.Sprint(a.ledger.Reads, a.ledger.Writes, a.ledger.Bytes), nil
	}
}
