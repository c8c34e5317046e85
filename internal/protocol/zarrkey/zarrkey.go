// Package zarrkey tells from its name whether a key may be a part of a Zarr array, of version 2 or 3.
//
// An array reads a missing chunk as its fill value, and any chunk that it finds as its own. So code that
// may make a chunk vanish, or leave an old one behind, must know which keys are chunks.
package zarrkey

import (
	"path"
	"strings"
)

// The names of metadata. In version 3 a group has the same as an array.
const (
	MetadataV3     = "zarr.json"
	MetadataV2     = ".zarray"
	consolidatedV2 = ".zmetadata"
)

// An array has at most maxDimensions, and no chunk has an index of more than maxDigits.
const maxDimensions, maxDigits = 32, 10

// IsMetadata reports whether key is named as an array's metadata.
func IsMetadata(key string) bool { return hasName(key, MetadataV3) || hasName(key, MetadataV2) }

// OpensArrays reports whether an array can be opened by key: its metadata, or a group's consolidated copy of that.
func OpensArrays(key string) bool { return IsMetadata(key) || hasName(key, consolidatedV2) }

func hasName(key, name string) bool {
	folder, found := strings.CutSuffix(key, name)
	return found && (folder == "" || strings.HasSuffix(folder, "/"))
}

// Owners returns the metadata keys of all arrays that key could be a part of. For most keys there are none.
func Owners(key string) (owners []string) {
	folder, name := path.Split(key)
	switch {
	case name == MetadataV3 || name == MetadataV2:
		return []string{folder + MetadataV3, folder + MetadataV2}
	case name == ".zattrs":
		return []string{folder + MetadataV2}
	case strings.HasPrefix(name, "c.") && isDottedIndex(name[2:]):
		return []string{folder + MetadataV3}
	case strings.Contains(name, ".") && isDottedIndex(name):
		return []string{folder + MetadataV3, folder + MetadataV2}
	}
	// With the separator "/", the array may be any number of folders up.
	for dimensions := 0; dimensions < maxDimensions && isIndex(name); dimensions++ {
		owners = append(owners, folder+MetadataV3, folder+MetadataV2)
		folder, name = path.Split(strings.TrimSuffix(folder, "/"))
	}
	if name == "c" {
		owners = append(owners, folder+MetadataV3)
	}
	return owners
}

func isDottedIndex(name string) bool {
	for index := range strings.SplitSeq(name, ".") {
		if !isIndex(index) {
			return false
		}
	}
	return true
}

func isIndex(name string) bool {
	if name == "" || len(name) > maxDigits || name[0] == '0' && name != "0" {
		return false
	}
	return strings.Trim(name, "0123456789") == ""
}
