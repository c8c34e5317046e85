package jobs

import (
	"context"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/versions"
)

// commitVersions commits versions of a name, of which only the last and a tagged one are kept. Each must stay whole.
func commitVersions(ctx context.Context, r *run) (func(context.Context) error, error) {
	const last = 4
	name := r.key("name")
	loser, err := versions.Begin(ctx, r.Client, name, versions.BeginOptions{})
	if err != nil {
		return nil, err
	}
	defer loser.Abort()
	if _, err := loser.Put(ctx, "a", r.value(0, versionedSize)); err != nil {
		return nil, err
	}
	if err := r.commit(ctx, name, "first"); err != nil {
		return nil, err
	}
	for range last - 1 {
		if err := r.commit(ctx, name); err != nil {
			return nil, err
		}
	}
	_, err = loser.Commit(ctx, versions.CommitOptions{})
	return func(ctx context.Context) error {
		return errors.Join(
			r.wantVersion(ctx, name, versions.Selector{Tag: "first"}, 1),
			r.wantVersion(ctx, name, versions.Selector{}, last),
			wantError("a dropped version", r.wantVersion(ctx, name, versions.Selector{Number: 2}, 2), kvstore.ErrNotFound),
		)
	}, wantError("a commit on an old version", err, kvstore.ErrConflict)
}

const versionedSize = 150_000

var versionedKeys = []string{"a", "b", "c"}

// commit makes the next version of a name. All its keys have the value with the version's number.
func (r *run) commit(ctx context.Context, name string, tags ...string) error {
	tx, err := versions.Begin(ctx, r.Client, name, versions.BeginOptions{})
	if err != nil {
		return err
	}
	defer tx.Abort()
	for _, key := range versionedKeys {
		if _, err := tx.Put(ctx, key, r.value(int(tx.Base())+1, versionedSize)); err != nil {
			return err
		}
	}
	_, err = tx.Commit(ctx, versions.CommitOptions{Keep: 1, Tags: tags})
	return err
}

// wantVersion checks that a selector chooses the version that commit has made with a number.
func (r *run) wantVersion(ctx context.Context, name string, which versions.Selector, number int) error {
	snapshot, err := versions.Open(ctx, r.Client, name, which)
	if err != nil {
		return err
	}
	defer snapshot.Close()
	for _, key := range versionedKeys {
		got, _, err := snapshot.Get(ctx, key)
		if err != nil {
			return err
		}
		if err := r.wantValue(fmt.Sprintf("%s of %s at %+v", key, name, which), got, number); err != nil {
			return err
		}
	}
	return nil
}
