package history

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
)

// A counter's value is [Absent] plus the times that it has been raised. There are enough of them to reach every node.
const (
	counterName = "counter"
	counters    = 12
)

// count raises counters by conditional writes until running ends, and then reads them all.
// No call has a deadline, so each write must be known to be applied, or known not to be.
func (r *racer) count(running context.Context, prefix string) ([]Op, error) {
	for retry.Sleep(running, 10*time.Millisecond) == nil {
		key := fmt.Sprint(prefix, counterName, r.random.IntN(counters))
		err := r.read(key)
		if err == nil {
			// The larger size needs a reservation, which ends with its node.
			size := []int{100, 100, 100, 70_000}[r.random.IntN(4)]
			err = r.writeValue(WriteIf, key, r.seen[key].value+1, size)
		}
		if err != nil && !notApplied(err) {
			return nil, err
		}
	}
	for i := range counters {
		if err := r.read(fmt.Sprint(prefix, counterName, i)); err != nil {
			return nil, err
		}
	}
	return r.ops, nil
}

// CheckCounters returns an error unless each counter of [Endure] has ended at the number of
// raises that were acknowledged. It needs the histories of all who raised them.
func CheckCounters(ops []Op) error {
	raises, lastRead := map[string]uint64{}, map[string]Op{}
	for _, op := range ops {
		switch {
		case !strings.Contains(op.Key, "/"+counterName):
		case op.Kind == Read && op.Call >= lastRead[op.Key].Call:
			lastRead[op.Key] = op
		case op.Kind == WriteIf && !op.Conflict:
			raises[op.Key]++
		}
	}
	if len(raises) == 0 {
		return errors.New("no counter was raised")
	}
	for key, read := range lastRead {
		if read.Value != Absent+raises[key] {
			return fmt.Errorf("%w: %s ended at %d after %d acknowledged raises", ErrNotLinearizable, key, int64(read.Value-Absent), raises[key])
		}
	}
	return nil
}
