package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
)

// A Zarr array reads a missing chunk as its fill value, and any chunk that it finds as its own. So
// cp checks three things: no old chunk of the target would be left, no chunk in the store may vanish,
// and the target cannot be opened until all chunks have arrived.

func arraysOf(items []copyItem, name func(copyItem) string) *zarrkey.Copy {
	arrays := new(zarrkey.Copy)
	for _, item := range items {
		arrays.Add(name(item))
	}
	return arrays
}

func keyOf(item copyItem) string { return item.key }

// guardArrays marks the parts of arrays, and refuses them if their policies evict or expire.
func (c *copier) guardArrays(ctx context.Context, items []copyItem) error {
	if c.allowLoss {
		return nil
	}
	arrays := arraysOf(items, keyOf)
	var checks []kvstore.Read
	for i := range items {
		items[i].mustLast = arrays.InArray(items[i].key)
		if items[i].mustLast {
			checks = append(checks, kvstore.Read{Key: items[i].key, Options: []kvstore.ReadOption{request.NonEvictableRead}})
		}
	}
	_ = c.store.StatBatch(ctx, checks) // any other error shows in the copy, if it matters there
	for _, check := range checks {
		if errors.Is(check.Err, kvstore.ErrDenied) {
			return fmt.Errorf("%w; nothing was copied, see --allow-loss", about("copy", check.Key, check.Err))
		}
	}
	return nil
}

// checkKeys refuses keys of the target that would mix with the copied arrays.
func (c *copier) checkKeys(ctx context.Context, items []copyItem) error {
	arrays := arraysOf(items, keyOf)
	arrays.IsGroup = groupsAmong(items, keyOf, func(item copyItem) ([]byte, error) { return os.ReadFile(item.path) })
	if err := arrays.CheckStore(ctx, c.store); err != nil {
		return fmt.Errorf("nothing was copied: %w", err)
	}
	return nil
}

// checkFolder is checkKeys for a local target.
func (c *copier) checkFolder(ctx context.Context, target string, items []copyItem) error {
	target, err := filepath.Abs(target)
	if err != nil {
		return err
	}
	nameOf := func(item copyItem) string { return filepath.Join(target, item.path) }
	arrays := arraysOf(items, nameOf)
	arrays.IsGroup = groupsAmong(items, nameOf, func(item copyItem) ([]byte, error) { return zarrkey.Reader(ctx, c.store)(item.key) })
	for _, folder := range arrays.Folders() {
		err := filepath.WalkDir(folder, func(name string, entry fs.DirEntry, err error) error {
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			} else if err != nil || entry.IsDir() {
				return err
			}
			return arrays.Check(name)
		})
		if err != nil {
			return fmt.Errorf("nothing was copied: %w", err)
		}
	}
	err = arrays.CheckConsolidated(func(name string) ([]byte, error) {
		// A file that cannot be read is of no use to an array's readers either.
		value, _ := os.ReadFile(filepath.Join("/", name))
		return value, nil
	})
	if err != nil {
		return fmt.Errorf("nothing was copied: %w", err)
	}
	return nil
}

// groupsAmong returns a function that reads an item of the source to see whether it is a group's metadata.
func groupsAmong(items []copyItem, nameOf func(copyItem) string, read func(copyItem) ([]byte, error)) func(name string) bool {
	known := map[string]bool{}
	return func(name string) bool {
		if _, isKnown := known[name]; !isKnown {
			value, err := read(items[slices.IndexFunc(items, func(item copyItem) bool { return nameOf(item) == name })])
			known[name] = err == nil && !zarrkey.Parse(name, value).IsArray
		}
		return known[name]
	}
}

// opensArrays reports whether the target's value of a metadata key is more than a plain group's.
func opensArrays(key string, value []byte) bool {
	metadata := zarrkey.Parse(key, value)
	return value != nil && (metadata.IsArray || len(metadata.Consolidated) > 0)
}

// eachWithMetadataLast removes the metadata of the target's arrays, copies all else, and then the metadata from the
// innermost out. So a copy that fails leaves an array that does not open, and never a mix of two.
func (c *copier) eachWithMetadataLast(ctx context.Context, items []copyItem, remove func(copyItem) error, copyOne func(copyItem, io.Writer) error) error {
	var data []copyItem
	var metadataByDepth [][]copyItem
	for _, item := range items {
		if !zarrkey.OpensArrays(item.key) {
			data = append(data, item)
			continue
		}
		depth := strings.Count(item.key, "/")
		for len(metadataByDepth) <= depth {
			metadataByDepth = append(metadataByDepth, nil)
		}
		metadataByDepth[depth] = append(metadataByDepth[depth], item)
	}
	if len(data) > 0 {
		for _, item := range slices.Concat(metadataByDepth...) {
			if err := remove(item); err != nil {
				return about("replace", item.key, err)
			}
		}
	}
	slices.Reverse(metadataByDepth)
	return c.each(ctx, copyOne, append([][]copyItem{data}, metadataByDepth...)...)
}
