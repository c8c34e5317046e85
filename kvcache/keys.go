package kvcache

import (
	"encoding/hex"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parse"
)

// Limits of a cache's arguments.
const (
	// MaxHashSize is the most bytes of a block's hash.
	MaxHashSize = 1024
	// MaxBlocks is the most blocks of one prompt.
	MaxBlocks = 1 << 20
	// maxNamespaceSize leaves a key room for the longest hash, and for the suffix of a near copy.
	maxNamespaceSize = 1900
)

// Namespace says what a cache's blocks are. Two caches share blocks only if their prefixes and all these fields are equal.
type Namespace struct {
	// Model names the weights, and DType the type of the elements.
	Model, DType string
	// BlockSize is the number of tokens in a block, and Rank is the process's in a model that is split among several.
	BlockSize, Rank int
	// Layout is for whatever else changes a block's bytes, such as the number of ranks or the order of the dimensions.
	Layout string
}

// under returns the start of the keys of the namespace's blocks. The fields are escaped, so they make exactly one folder below
// the prefix, and no two namespaces have the same.
func (n Namespace) under(prefix string) (string, error) {
	if n.BlockSize < 0 || n.Rank < 0 {
		return "", invalid("block size %d and rank %d must not be negative", n.BlockSize, n.Rank)
	}
	if prefix != "" && !strings.HasSuffix(prefix, "/") {
		prefix += "/"
	}
	start := fmt.Sprintf("%smodel=%s,dtype=%s,block=%d,rank=%d,layout=%s/",
		prefix, url.QueryEscape(n.Model), url.QueryEscape(n.DType), n.BlockSize, n.Rank, url.QueryEscape(n.Layout))
	if len(start) > maxNamespaceSize {
		return "", invalid("the prefix and the namespace take %d bytes of each key; the limit is %d", len(start), maxNamespaceSize)
	}
	return start, nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", parse.ErrInvalid, fmt.Sprintf(format, args...))
}

// keyList is the keys of some blocks, in memory that is used again. A match takes about 200 ns for each key, and allocating the keys
// would add half as much.
type keyList struct {
	// keys point into text, so they are valid only until recycle.
	keys []string
	text []byte
}

var keyLists = sync.Pool{New: func() any { return new(keyList) }}

func (l *keyList) recycle() { keyLists.Put(l) }

// keysOf returns the keys of some blocks. A caller that recycles them must copy any that it keeps.
func (c *Cache) keysOf(hashes [][]byte) (*keyList, error) {
	if len(hashes) > MaxBlocks {
		return nil, invalid("a prompt of %d blocks; the limit is %d", len(hashes), MaxBlocks)
	}
	var total int
	for i, hash := range hashes {
		if len(hash) == 0 || len(hash) > MaxHashSize {
			return nil, invalid("hash %d has %d bytes; a hash has 1 to %d", i, len(hash), MaxHashSize)
		}
		total += len(c.namespace) + hex.EncodedLen(len(hash))
	}
	l := keyLists.Get().(*keyList)
	l.keys, l.text = l.keys[:0], slices.Grow(l.text[:0], total)
	for _, hash := range hashes {
		start := len(l.text)
		l.text = append(l.text, c.namespace...)
		l.text = hex.AppendEncode(l.text, hash)
		l.keys = append(l.keys, memory.StringOf(l.text[start:]))
	}
	return l, nil
}
