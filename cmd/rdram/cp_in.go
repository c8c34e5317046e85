package main

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
)

// copyIn copies a local file or folder to key, which is a prefix with -r.
func (c *copier) copyIn(ctx context.Context, source, key string) error {
	items, err := c.findFiles(ctx, source, key)
	if err != nil {
		return err
	}
	if err := c.guardArrays(ctx, items); err != nil {
		return err
	}
	if c.recursive {
		if err := c.checkKeys(ctx, items); err != nil {
			return fmt.Errorf("nothing was copied: %w", err)
		}
	}
	var u uploads
	// remove deletes old metadata through which an array could be opened. A plain group's metadata may stay.
	remove := func(item copyItem) error {
		old, err := zarrkey.Reader(ctx, c.store)(item.key)
		if err != nil || !opensArrays(item.key, old) {
			return err
		}
		return c.store.Delete(ctx, item.key)
	}
	return c.copyMetadataLast(ctx, items, remove, func(item copyItem, progress io.Writer) error {
		return u.run(progress, func(progress io.Writer) error { return c.upload(ctx, item, progress) })
	})
}

// upload stores one file. For a part of an array the node checks the policy again, in case it changed during the copy.
func (c *copier) upload(ctx context.Context, item copyItem, progress io.Writer) error {
	f, err := os.Open(item.path)
	if err != nil {
		return err
	}
	defer f.Close()
	var option kvstore.WriteOption
	if item.requireNonEvictable {
		option = request.NonEvictableWrite
	}
	_, err = put(ctx, c.store, item.key, f, progress, option)
	return err
}

// findFiles lists the files to copy, with their keys. It fails for anything that cannot be copied, rather than skip
// it.
func (c *copier) findFiles(ctx context.Context, source, key string) (items []copyItem, err error) {
	add := func(path, key string) error {
		stat, err := os.Stat(path)
		switch {
		case err != nil:
			return err
		case stat.IsDir() && !c.recursive:
			return usageError{fmt.Errorf("%s is a folder; use -r", quote(path))}
		case !stat.Mode().IsRegular():
			return fmt.Errorf("%s is not a regular file, or a link to one", quote(path))
		case len(key) > kvstore.MaxKeySize:
			return fmt.Errorf("the key of %s is longer than %d bytes", quote(path), kvstore.MaxKeySize)
		}
		items = append(items, copyItem{path: path, key: key, size: stat.Size()})
		return ctx.Err()
	}
	if !c.recursive {
		if key == zarrkey.Folder(key) { // the key names a folder, so the file goes inside it
			key += filepath.Base(source)
		}
		err = add(source, key)
		return items, err
	}
	// WalkDir follows no symbolic link, not even at its root, so resolve that here. The slash makes it fail for a file.
	source, err = filepath.EvalSymlinks(source + "/")
	if err != nil {
		return nil, fmt.Errorf("-r needs a folder: %w", err)
	}
	err = filepath.WalkDir(source, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		relative, err := filepath.Rel(source, path)
		if err != nil {
			return err
		}
		return add(path, key+relative)
	})
	return items, err
}
