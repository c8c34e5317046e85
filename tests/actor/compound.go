package main

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// doomed is a store that kills its process in place of one of its writes. Those are all the steps that leave a trace.
type doomed struct {
	compound.Store
	writesLeft atomic.Int64
}

func (a *actor) doomedAt(write int) *doomed {
	d := &doomed{Store: a.Stored()}
	d.writesLeft.Store(int64(write))
	return d
}

func (d *doomed) Write(ctx context.Context, batch []compound.Write) error {
	// A batch of pieces is cut in two, so that the writer also dies with only some of them stored.
	half := len(batch) / 2
	if d.writesLeft.Add(-1) == 0 {
		_ = d.Store.Write(ctx, batch[:half])
		return syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	return d.Store.Write(ctx, batch)
}

// putUntilKilled writes a striped value, and dies at one of its writes if it makes so many.
func (a *actor) putUntilKilled(ctx context.Context, key string, write int, id uint64) error {
	const size = 70_000
	p, err := compound.BeginPut(ctx, a.doomedAt(write), key, request.WriteOptions{}, size)
	if err != nil {
		return err
	}
	defer p.Abort()
	values := []compound.Value{{Parts: [][]byte{pattern.New(id, size)}}}
	if err := p.WriteValues(ctx, values); err != nil {
		return err
	}
	_, err = p.Commit(ctx, values[0].Layout)
	return err
}

// commitUntilKilled is putUntilKilled for a version as [history.FollowVersions] makes them.
func (a *actor) commitUntilKilled(ctx context.Context, name string, write int) error {
	d, err := compound.Begin(ctx, a.doomedAt(write), name, compound.Options{})
	if err != nil {
		return err
	}
	values := make([]compound.Value, len(history.VersionKeys))
	for i := range values {
		values[i].Parts = [][]byte{pattern.New(d.Base.Number+1, history.VersionSize)}
	}
	if err := d.WriteValues(ctx, values); err != nil {
		d.Abort()
		return err
	}
	var changes compound.Changes
	for i, key := range history.VersionKeys {
		changes.Entries = append(changes.Entries, compound.Entry{Key: key, Generation: kvstore.Generation(hidden.NewID()), Layout: values[i].Layout})
	}
	_, err = d.Commit(ctx, changes, compound.CommitOptions{Keep: 1})
	return err
}

// follow starts [history.FollowVersions]. The command "followed" ends it.
func (a *actor) follow(name string, mayFillUp bool) {
	running, stop := context.WithCancel(context.Background())
	var checked int
	var follower errgroup.Group
	follower.Go(func() (err error) {
		checked, err = history.FollowVersions(running, a.Client, name, mayFillUp)
		return err
	})
	a.followed = func() (int, error) {
		stop()
		if err := follower.Wait(); err != nil {
			return 0, errors.New(err.Error()) // without its kind, to which main would shorten it
		}
		return checked, nil
	}
}

// garbage returns how many bytes the pieces have beyond those of the striped values and the latest versions.
func (a *actor) garbage(ctx context.Context) (bytes int64, _ error) {
	for entry, err := range request.Entries(ctx, a, kvstore.Query{}) {
		if err != nil {
			return 0, err
		} else if entry.Info.Striped || entry.Info.Versioned {
			bytes -= entry.Info.Size
		}
	}
	for q, more := (kvstore.Query{}), true; more; more = q.Start != "" {
		page, err := a.Stored().List(ctx, request.List{Query: q, Scope: request.HiddenKeys})
		if err != nil {
			return 0, err
		}
		for _, entry := range page.Entries {
			if hidden.NameOf(entry.Key).Kind == hidden.Piece {
				bytes += entry.Info.Size
			}
		}
		q.Start = page.Next
	}
	return bytes, nil
}
