package jobs

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/remotedram/remotedram/versions"
)

// backup saves values and a name's versions to a file, deletes them, and restores them under another prefix.
func backup(ctx context.Context, r *run) (func(context.Context) error, error) {
	sizes := []int{100, 100, 5000, 5000, 70_000, 400_000}
	saved, restored, file := r.key("saved/"), r.key("restored/"), filepath.Join(r.Scratch, "backup")
	if err := errors.Join(r.putAll(ctx, saved+"values/", sizes), r.commit(ctx, saved+"name")); err != nil {
		return nil, err
	}
	if err := r.rdram(ctx, "backup", saved, file); err != nil {
		return nil, err
	}
	if err := r.deletePrefix(ctx, saved); err != nil {
		return nil, err
	}
	return func(ctx context.Context) error {
		return errors.Join(r.wantAll(ctx, restored+"values/", sizes), r.wantVersion(ctx, restored+"name", versions.Selector{}, 1))
	}, r.rdram(ctx, "restore", file, "--prefix", restored)
}
