package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// copyOut copies a key to a local file, or with -r all keys with the prefix key into a local folder.
func (c *copier) copyOut(ctx context.Context, target, key string) error {
	if !c.recursive {
		return c.copyKeyOut(ctx, target, key)
	}
	items, err := c.findKeys(ctx, key)
	if err != nil {
		return err
	}
	return c.copyIntoFolder(ctx, target, items)
}

// copyIntoFolder downloads items into the folder target, which it creates if needed.
func (c *copier) copyIntoFolder(ctx context.Context, target string, items []copyItem) error {
	if err := c.guardArrays(ctx, items); err != nil {
		return err
	}
	if err := os.MkdirAll(target, 0o777); err != nil {
		return err
	}
	// An os.Root follows no symbolic link out of the folder, so no key can write outside it.
	root, err := os.OpenRoot(target)
	if err != nil {
		return err
	}
	defer root.Close()
	if c.recursive {
		if err := c.checkFolder(ctx, target, items); err != nil {
			return fmt.Errorf("nothing was copied: %w", err)
		}
	}
	remove := func(item copyItem) error { return emptyMetadata(root, item.path) }
	return c.copyMetadataLast(ctx, items, remove, func(item copyItem, progress io.Writer) error {
		return replaceInRoot(root, item.path, func(f *os.File) error { return c.download(ctx, item.key, f, progress) })
	})
}

// copyKeyOut copies one key to the file target. If target is a folder, the file is named after the key's last part.
func (c *copier) copyKeyOut(ctx context.Context, target, key string) error {
	info, err := c.store.Stat(ctx, key)
	if err != nil {
		// The store has no folders, so look for any key below this one to tell that the user forgot -r.
		if page, _ := c.store.List(ctx, kvstore.Query{Prefix: strings.TrimSuffix(key, "/") + "/", Limit: 1}); len(page.Entries) > 0 {
			return usageError{fmt.Errorf("%s is a folder; use -r", quote(key))}
		}
		return about("copy", key, err)
	}
	if stat, err := os.Stat(target); err == nil && stat.IsDir() {
		name := key[strings.LastIndex(key, "/")+1:]
		if !isPathInside(name) {
			return fmt.Errorf("key %s does not end in a valid file name; name the target file", quote(key))
		}
		return c.copyIntoFolder(ctx, target, []copyItem{{path: name, key: key, size: info.Size}})
	}
	download := func(_ copyItem, progress io.Writer) error {
		return replaceFile(target, 0o666, func(f *os.File) error { return c.download(ctx, key, f, progress) })
	}
	return c.copyStages(ctx, download, []copyItem{{path: target, key: key, size: info.Size}})
}

// download writes one value to f. The reader pins one generation, so a concurrent put cannot give a mix of two values.
func (c *copier) download(ctx context.Context, key string, f *os.File, progress io.Writer) error {
	value, _, err := c.store.NewReader(ctx, key)
	if err != nil {
		return err
	}
	defer value.Close()
	_, err = transfer(forDisplay(f), value, value.Size(), progress)
	return err
}

// isPathInside reports whether name is a valid relative path in its canonical form. Such a path cannot leave a folder,
// and no two of them name the same file.
func isPathInside(name string) bool {
	return !strings.Contains(name, "\x00") &&
		!slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool {
			return part == "" || part == "." || part == ".." || len(part) > syscall.NAME_MAX
		})
}

// findKeys lists the keys with a prefix, with their relative paths. It fails if there is none, or if a key cannot
// become a file.
func (c *copier) findKeys(ctx context.Context, prefix string) (items []copyItem, err error) {
	files := map[string]bool{}
	for e, err := range request.Entries(ctx, c.store, kvstore.Query{Prefix: prefix}) {
		if err != nil {
			return nil, err
		}
		name := e.Key[len(prefix):]
		if !isPathInside(name) {
			return nil, fmt.Errorf("key %s is no path inside the target folder; nothing was copied", quote(e.Key))
		}
		if e.Info.Versioned {
			return nil, fmt.Errorf("nothing was copied: %w", about("key", e.Key, compound.ErrVersioned))
		}
		// Keys are listed in order, so a key that is also a folder has been seen before the keys inside it.
		for folder := path.Dir(name); folder != "."; folder = path.Dir(folder) {
			if files[folder] {
				return nil, fmt.Errorf("key %s is also the folder of %s; nothing was copied", quote(prefix+folder), quote(e.Key))
			}
		}
		files[name] = true
		items = append(items, copyItem{path: name, key: e.Key, size: e.Info.Size})
	}
	if len(items) == 0 {
		return nil, about("copy", prefix, kvstore.ErrNotFound)
	}
	return items, nil
}

// emptyMetadata keeps an old array from being opened, by replacing its metadata with an empty file. Deleting the file
// would lose its mode, which the new metadata should inherit.
func emptyMetadata(root *os.Root, name string) error {
	old, _ := root.ReadFile(name) // a file that cannot be read opens no array
	if !opensArrays(name, old) {
		return nil
	}
	return replaceInRoot(root, name, func(*os.File) error { return nil })
}

// replaceInRoot is replaceFile for a path inside root. It creates the folders on the way, and replaces a symbolic link
// at name instead of following it.
func replaceInRoot(root *os.Root, name string, write func(*os.File) error) error {
	// Refuse a symbolic link among the folders: through it, two keys could land on the same file.
	for folder := path.Dir(name); folder != "."; folder = path.Dir(folder) {
		if stat, err := root.Lstat(folder); err == nil && !stat.IsDir() {
			return fmt.Errorf("%s in the target is not a folder", quote(folder))
		}
	}
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	temporary := path.Join(path.Dir(name), ".rdram-"+rand.Text())
	f, err := root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	if old, statErr := root.Lstat(name); statErr == nil && old.Mode().IsRegular() {
		err = f.Chmod(old.Mode())
	}
	err = errors.Join(err, write(f), f.Close())
	if err == nil {
		err = root.Rename(temporary, name)
	}
	if err != nil {
		_ = root.Remove(temporary)
	}
	return err
}
