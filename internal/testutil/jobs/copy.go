package jobs

import (
	"context"
	"path/filepath"
)

// copyFolders copies keys to local files and back before the faults. After them it copies those to a bucket and back. The files and
// the objects are mirrors, so each copy replaces those of the round before.
func copyFolders(ctx context.Context, r *run) (func(context.Context) error, error) {
	sizes := []int{100, 100, 5000, 5000, 70_000, 400_000}
	copyThrough := func(ctx context.Context, from, through, to string) error {
		if err := r.rdram(ctx, "cp", "-r", "--delete", "rdram:///"+r.key(from), through); err != nil {
			return err
		}
		if err := r.rdram(ctx, "cp", "-r", through, "rdram:///"+r.key(to)); err != nil {
			return err
		}
		return r.wantAll(ctx, r.key(to+"/"), sizes)
	}
	if err := r.putAll(ctx, r.key("first/"), sizes); err != nil {
		return nil, err
	}
	return func(ctx context.Context) error {
		return copyThrough(ctx, "second", r.S3+"/copy", "third")
	}, copyThrough(ctx, "first", filepath.Join(r.Scratch, "copy"), "second")
}
