package history

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// Ledger is a workload that is the only writer of its keys, so it knows which values each key may have without keeping
// a history. Its values take about 60 MiB.
type Ledger struct {
	Reads, Writes, Bytes uint64

	client *client.Client
	random *rand.Rand
	last   uint64
	// acknowledged has the id of each key's latest acknowledged write, or 0. The writes in unknown may land at any time.
	acknowledged [ledgerKeys]uint64
	unknown      [ledgerKeys][]uint64
}

const ledgerKeys = 600

// NewLedger returns a ledger for a cluster that has none of the ledger's keys yet.
func NewLedger(c *client.Client, seed uint64) *Ledger {
	return &Ledger{client: c, random: rand.New(rand.NewPCG(seed, 0))}
}

func ledgerKey(i int) string { return fmt.Sprint("ledger/", i) }

// Run reads and writes in small batches until running ends. Then it checks every key, so the cluster must be healthy.
func (l *Ledger) Run(running context.Context) error {
	for retry.Sleep(running, 10*time.Millisecond) == nil {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		keys := l.random.Perm(ledgerKeys)[:1+l.random.IntN(4)]
		err := l.read(ctx, keys)
		if err == nil && l.random.IntN(2) == 0 {
			err = l.write(ctx, keys)
		}
		cancel()
		if !isTolerated(err) {
			return err
		}
	}
	return l.read(context.Background(), l.random.Perm(ledgerKeys))
}

// isTolerated reports whether err is nil or explained by a fault. The keys of a node that is only cut off or frozen
// look lost for a while.
func isTolerated(err error) bool {
	return err == nil || slices.ContainsFunc([]error{kvstore.ErrUnavailable, kvstore.ErrDataLost, kvstore.ErrOutcomeUnknown, kvstore.ErrFull, context.DeadlineExceeded},
		func(kind error) bool { return errors.Is(err, kind) })
}

func (l *Ledger) write(ctx context.Context, keys []int) error {
	batch := make([]kvstore.Write, len(keys))
	for i, key := range keys {
		size := []int{100, 100, 100, 100, 4000, 4000, 4000, 70_000, 70_000, 900_000}[key%10]
		batch[i] = kvstore.Write{Key: ledgerKey(key), Value: pattern.New(l.last+uint64(i)+1, size)}
	}
	err := l.client.PutBatch(ctx, batch)
	if errors.Is(err, kvstore.ErrOutcomeUnknown) && !expired(ctx) {
		return fmt.Errorf("%w: %s", errGaveUp, err.Error())
	}
	for i, key := range keys {
		l.last++
		if batch[i].Err == nil {
			l.acknowledged[key] = l.last
			l.Writes++
			l.Bytes += uint64(len(batch[i].Value))
		} else if errors.Is(batch[i].Err, kvstore.ErrOutcomeUnknown) {
			l.unknown[key] = append(l.unknown[key], l.last)
		}
	}
	return err
}

func (l *Ledger) read(ctx context.Context, keys []int) (failure error) {
	batch := make([]kvstore.Read, len(keys))
	for i, key := range keys {
		batch[i].Key = ledgerKey(key)
	}
	_ = l.client.GetBatch(ctx, batch) // each has its own error
	for i, key := range keys {
		switch r, got := &batch[i], pattern.Identify(batch[i].Value); {
		case r.Err != nil && !errors.Is(r.Err, kvstore.ErrNotFound):
			failure = r.Err
		case r.Err == nil && got == 0:
			return fmt.Errorf("%s has bytes that no write made", r.Key)
		case got != l.acknowledged[key] && !slices.Contains(l.unknown[key], got):
			return fmt.Errorf("%s has write %d, but %d was acknowledged", r.Key, got, l.acknowledged[key])
		default:
			l.Reads++
			l.Bytes += uint64(len(r.Value))
		}
	}
	return failure
}
