package history

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/versions"
)

// VersionKeys are the keys that each version of [FollowVersions] changes, in order. Their values have VersionSize bytes.
var VersionKeys = []string{"first", "middle", "z"}

// VersionSize is long enough for several pieces, if the client stripes short values.
const VersionSize = 40_000

// FollowVersions commits and reads versions of a name through a cluster's faults, until running ends. All values of a version
// have its number as their id. It fails if a snapshot has any other, or is older than a version that it has seen before.
// It returns how many snapshots it has checked. mayFillUp says that the faults include a full disk, which refuses commits.
func FollowVersions(running context.Context, c *client.Client, name string, mayFillUp bool) (checked int, _ error) {
	var latest uint64
	for retry.Sleep(running, 20*time.Millisecond) == nil {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		committed, err := commitNext(ctx, c, name)
		latest = max(latest, committed)
		if err == nil || errors.Is(err, kvstore.ErrConflict) {
			latest, err = checkLatest(ctx, c, name, latest)
		}
		cancel()
		switch {
		case err == nil:
			checked++
		case mayFillUp && errors.Is(err, kvstore.ErrFull):
		case !notApplied(err) && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, kvstore.ErrOutcomeUnknown):
			return checked, err
		}
	}
	return checked, nil
}

func commitNext(ctx context.Context, c *client.Client, name string) (uint64, error) {
	tx, err := versions.Begin(ctx, c, name, versions.BeginOptions{})
	if err != nil {
		return 0, err
	}
	defer tx.Abort()
	for _, key := range VersionKeys {
		if _, err := tx.Put(ctx, key, pattern.New(tx.Base()+1, VersionSize)); err != nil {
			return 0, err
		}
	}
	v, err := tx.Commit(ctx, versions.CommitOptions{Keep: 1})
	return v.Number, err
}

// checkLatest reads the latest version slowly, so that others replace it meanwhile. It returns the highest number seen.
func checkLatest(ctx context.Context, c *client.Client, name string, seen uint64) (uint64, error) {
	s, err := versions.Open(ctx, c, name, versions.Selector{})
	if err != nil {
		return seen, err
	}
	defer s.Close()
	number := s.Version().Number
	if number < seen {
		return seen, fmt.Errorf("version %d is the latest, after %d was", number, seen)
	}
	for _, key := range VersionKeys {
		time.Sleep(20 * time.Millisecond)
		value, _, err := s.Get(ctx, key)
		if err != nil {
			return number, err
		} else if id := pattern.Identify(value); id != number {
			return number, fmt.Errorf("version %d has the %q of version %d", number, key, id)
		}
	}
	return number, nil
}
