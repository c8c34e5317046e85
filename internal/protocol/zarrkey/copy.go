package zarrkey

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Copy is the set of keys that a copy or a restore is about to write. It finds keys in the target that would corrupt
// the copied arrays: old chunks that the copy does not replace, and stale consolidated metadata. The zero Copy is
// empty. It is not safe for concurrent use.
type Copy struct {
	// IsGroup, if set, reports whether a metadata key of the copy describes a group, which has no chunks.
	IsGroup func(key string) bool
	// keys has only the keys that may be parts of arrays.
	keys map[string]bool
}

// Add records a key that the copy will write.
func (c *Copy) Add(key string) {
	if len(Owners(key)) == 0 && !OpensArrays(key) {
		return
	}
	if c.keys == nil {
		c.keys = map[string]bool{}
	}
	c.keys[key] = true
}

// InArray reports whether key is a part of an array whose metadata is in the copy.
func (c *Copy) InArray(key string) bool {
	return slices.ContainsFunc(Owners(key), func(owner string) bool { return c.keys[owner] })
}

// Folders returns the outermost folders in which the copy has metadata. Each is empty, or ends in a slash.
func (c *Copy) Folders() (outermost []string) {
	var all []string
	for key := range c.keys {
		if IsMetadata(key) {
			folder, _ := path.Split(key)
			all = append(all, folder)
		}
	}
	// In sorted order, a folder comes directly before the folders inside it.
	slices.Sort(all)
	for _, folder := range all {
		if len(outermost) == 0 || !strings.HasPrefix(folder, outermost[len(outermost)-1]) {
			outermost = append(outermost, folder)
		}
	}
	return outermost
}

// Check returns an error if existing, a key of the target, would survive the copy and then be read as a part of a
// copied array.
func (c *Copy) Check(existing string) error {
	wouldRead := func(owner string) bool {
		return c.keys[owner] && (IsMetadata(existing) || c.IsGroup == nil || !c.IsGroup(owner))
	}
	if c.keys[existing] || !slices.ContainsFunc(Owners(existing), wouldRead) {
		return nil
	}
	return fmt.Errorf("the target has %.200q, which the source lacks, and which would be read as a part of the new array; remove the old array first", existing)
}

// CheckConsolidated returns an error if a group in the target has a consolidated copy of metadata that the copy
// replaces, unless the copy replaces the group's metadata too. Readers would decode the new chunks by the old metadata.
// read returns the value of a key in the target, or nil if it has none.
func (c *Copy) CheckConsolidated(read func(key string) ([]byte, error)) error {
	groups := map[string]Metadata{}
	for key := range c.keys {
		if !IsMetadata(key) {
			continue
		}
		for _, folder := range foldersAbove(key) {
			for _, group := range []string{folder + consolidatedV2, folder + MetadataV3} {
				if _, isRead := groups[group]; !isRead && !c.keys[group] {
					value, err := read(group)
					if err != nil {
						return err
					}
					groups[group] = Parse(group, value)
				}
				if groups[group].Consolidated[key[len(folder):]] {
					return fmt.Errorf("the target's %.200q has a copy of the old %.200q; remove it, or copy the whole group with its own", group, key)
				}
			}
		}
	}
	return nil
}

// foldersAbove returns every folder that contains key, starting with the root, "".
func foldersAbove(key string) []string {
	folders := []string{""}
	for i := range len(key) {
		if key[i] == '/' {
			folders = append(folders, key[:i+1])
		}
	}
	return folders
}

// Store is the part of a client that the checks use.
type Store interface {
	request.Lister
	Get(context.Context, string, ...kvstore.ReadOption) ([]byte, kvstore.Info, error)
}

// Reader returns a read function for [Copy.CheckConsolidated]. A key that is lost, or that the caller may not read,
// counts as missing.
func Reader(ctx context.Context, store Store) func(key string) ([]byte, error) {
	return func(key string) ([]byte, error) {
		value, _, err := store.Get(ctx, key)
		if errors.Is(err, kvstore.ErrNotFound) || errors.Is(err, kvstore.ErrDenied) || errors.Is(err, kvstore.ErrDataLost) {
			return nil, nil
		}
		return value, err
	}
}

// CheckStore runs [Copy.Check] on every key of store in the copy's folders, and then [Copy.CheckConsolidated].
func (c *Copy) CheckStore(ctx context.Context, store Store) error {
	for _, folder := range c.Folders() {
		for entry, err := range request.Entries(ctx, store, kvstore.Query{Prefix: folder}) {
			if err != nil {
				return err
			}
			if err := c.Check(entry.Key); err != nil {
				return err
			}
		}
	}
	return c.CheckConsolidated(Reader(ctx, store))
}
