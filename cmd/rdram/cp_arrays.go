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

// A Zarr array reads a missing chunk as its fill value, and takes any chunk that it finds for its own. A careless copy
// would therefore give wrong data without any error. cp prevents that in three ways:
//
//  1. guardArrays refuses an array under a policy that evicts or expires keys, where chunks could go missing.
//  2. checkKeys and checkFolder refuse a target with old chunks that the copy would not replace.
//  3. copyMetadataLast keeps an array from being opened until all its chunks have arrived.

// arraysOf describes the arrays among items, by the names that nameOf says they will have in the target.
//
// In Zarr 3 the metadata of a group has the same name as an array's. When the result has to tell them apart, it calls
// read for the source's item, and remembers the answer.
func arraysOf(items []copyItem, nameOf func(copyItem) string, read func(copyItem) ([]byte, error)) *zarrkey.Copy {
	isGroup := map[string]bool{}
	arrays := &zarrkey.Copy{IsGroup: func(name string) bool {
		if _, known := isGroup[name]; !known {
			value, err := read(items[slices.IndexFunc(items, func(item copyItem) bool { return nameOf(item) == name })])
			isGroup[name] = err == nil && !zarrkey.Parse(name, value).IsArray
		}
		return isGroup[name]
	}}
	for _, item := range items {
		arrays.Add(nameOf(item))
	}
	return arrays
}

// keyOf is the name of an item in the store, for [arraysOf].
func keyOf(item copyItem) string { return item.key }

// guardArrays marks the items that are parts of arrays, and fails if the policy of any of them evicts or expires keys.
// It asks the nodes, so that nothing is copied before the refusal.
func (c *copier) guardArrays(ctx context.Context, items []copyItem) error {
	if c.allowLoss {
		return nil
	}
	arrays := arraysOf(items, keyOf, nil) // InArray goes by names alone, and reads nothing
	var checks []kvstore.Read
	for i := range items {
		items[i].requireNonEvictable = arrays.InArray(items[i].key)
		if items[i].requireNonEvictable {
			checks = append(checks, kvstore.Read{Key: items[i].key, Options: []kvstore.ReadOption{request.NonEvictableRead}})
		}
	}
	_ = c.store.StatBatch(ctx, checks) // only ErrDenied matters here; the copy meets any other error itself
	for _, check := range checks {
		if errors.Is(check.Err, kvstore.ErrDenied) {
			return fmt.Errorf("%w; nothing was copied, see --allow-loss", about("copy", check.Key, check.Err))
		}
	}
	return nil
}

// checkKeys fails if the store has keys that the copy would not replace, and that a copied array would read.
func (c *copier) checkKeys(ctx context.Context, items []copyItem) error {
	read := func(item copyItem) ([]byte, error) { return os.ReadFile(item.path) }
	return arraysOf(items, keyOf, read).CheckStore(ctx, c.store)
}

// checkFolder is checkKeys for a local target. It uses absolute paths as names, so that it also finds the consolidated
// metadata of a group above the target.
func (c *copier) checkFolder(ctx context.Context, target string, items []copyItem) error {
	target, err := filepath.Abs(target)
	if err != nil {
		return err
	}
	nameOf := func(item copyItem) string { return filepath.Join(target, item.path) }
	arrays := arraysOf(items, nameOf, func(item copyItem) ([]byte, error) { return zarrkey.Reader(ctx, c.store)(item.key) })
	for _, folder := range arrays.Folders() {
		err := filepath.WalkDir(folder, func(name string, entry fs.DirEntry, err error) error {
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			if err != nil || entry.IsDir() {
				return err
			}
			return arrays.Check(name)
		})
		if err != nil {
			return err
		}
	}
	return arrays.CheckConsolidated(func(name string) ([]byte, error) {
		// A file that cannot be read is of no use to an array's readers either.
		value, _ := os.ReadFile(filepath.Join("/", name))
		return value, nil
	})
}

// opensArrays reports whether an array could be opened through this value of a metadata key: it is an array's
// metadata, or a group's with a consolidated copy of some. A nil value is a key that does not exist.
func opensArrays(key string, value []byte) bool {
	metadata := zarrkey.Parse(key, value)
	return value != nil && (metadata.IsArray || len(metadata.Consolidated) > 0)
}

// copyMetadataLast copies items in an order that is safe to interrupt. It calls remove for each metadata item, so that
// the target's old arrays no longer open. Then it copies the data, and then the metadata, deepest first. So a copy
// that fails leaves an array that does not open, and never a mix of two arrays. A copy of only metadata removes
// nothing.
func (c *copier) copyMetadataLast(ctx context.Context, items []copyItem, remove func(copyItem) error, copyOne func(copyItem, io.Writer) error) error {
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
	return c.copyStages(ctx, copyOne, append([][]copyItem{data}, metadataByDepth...)...)
}
