// Package zarrkey tells from a key's name whether the key may be a part of a Zarr array, of version 2 or 3.
//
// An array reads a missing chunk as its fill value, and takes any chunk that it finds for its own. So it returns wrong
// data, with no error, if a chunk vanishes or an old chunk is left behind. Code that could cause either, such as a TTL
// or a copy, uses this package to find the keys that are at risk.
//
// A name alone cannot prove that a key is a chunk. [Owners] errs on the side of yes, and callers then look at the
// metadata keys that it returns. The package has no locks, and does no I/O except through the [Store] that a caller
// passes.
package zarrkey

import (
	"path"
	"strings"
)

// The names of metadata keys. In version 3, a group's metadata has the same name as an array's.
const (
	MetadataV3     = "zarr.json"
	MetadataV2     = ".zarray"
	consolidatedV2 = ".zmetadata"
)

// An array has at most maxDimensions dimensions, and a chunk's index along one has at most maxDigits digits.
const maxDimensions, maxDigits = 32, 10

// IsMetadata reports whether key has the name of an array's metadata.
func IsMetadata(key string) bool { return hasName(key, MetadataV3) || hasName(key, MetadataV2) }

// OpensArrays reports whether a reader could open an array from key: the key has the name of an array's metadata, or of
// a group's consolidated copy of such metadata.
func OpensArrays(key string) bool { return IsMetadata(key) || hasName(key, consolidatedV2) }

// Folder returns the prefix of the keys inside a folder. It adds a slash, unless name is empty or already ends in one.
func Folder(name string) string {
	if name == "" || strings.HasSuffix(name, "/") {
		return name
	}
	return name + "/"
}

// hasName reports whether the last path element of key is name.
func hasName(key, name string) bool {
	folder, found := strings.CutSuffix(key, name)
	return found && (folder == "" || strings.HasSuffix(folder, "/"))
}

// Owners returns the metadata keys of all arrays that key could be a part of, as a chunk, as attributes or as metadata.
// For most keys there are none.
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
	// The default key encoding of version 3 puts "c" before the indices.
	if name == "c" {
		owners = append(owners, folder+MetadataV3)
	}
	return owners
}

// isDottedIndex reports whether name is a list of chunk indices such as "0.12".
func isDottedIndex(name string) bool {
	for index := range strings.SplitSeq(name, ".") {
		if !isIndex(index) {
			return false
		}
	}
	return true
}

// isIndex reports whether name is a decimal number without leading zeros, as Zarr writes a chunk's index.
func isIndex(name string) bool {
	if name == "" || len(name) > maxDigits || name[0] == '0' && name != "0" {
		return false
	}
	return strings.Trim(name, "0123456789") == ""
}
