package kvstoretest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// lists pages through q and compares the entries, with a "*" after each prefix.
func (k *checker) lists(q kvstore.Query, want ...string) {
	k.Helper()
	var got []string
	for range len(want) + 1 {
		page, err := k.List(k.ctx, q)
		if k.is(err, nil); q.Limit > 0 && len(page.Entries) > q.Limit {
			k.Fatalf("a page has %d entries; the limit is %d", len(page.Entries), q.Limit)
		}
		for _, entry := range page.Entries {
			if entry.IsPrefix {
				entry.Key += "*"
			}
			got = append(got, entry.Key)
		}
		if q.Start = page.Next; q.Start == "" {
			break
		}
	}
	if !slices.Equal(got, want) {
		k.Fatalf("%+q listed %d entries %.20q, want %d %.20q", []string{q.Prefix, q.End, q.Delimiter}, len(got), got, len(want), want)
	}
}

func (k *checker) putEmpty(keys []string) {
	k.Helper()
	batch := make([]kvstore.Write, len(keys))
	for i, key := range keys {
		// Spread out, so that the order of the listing is not that of the writes.
		batch[i*7919%len(keys)].Key = key
	}
	k.is(k.PutBatch(k.ctx, batch), nil)
}

func checkList(k *checker) {
	k.lists(kvstore.Query{})
	all := []string{"", "a", "a-b", "a/", "a/b", "a/c/d", "a/c/e", "a0", "b::c", "\x80", "\xff", "\xff\xffx", "\xff\xffy"}
	k.putEmpty(all)
	for _, limit := range []int{0, 1, 2, -1} {
		k.lists(kvstore.Query{Limit: limit}, all...)
		k.lists(kvstore.Query{Limit: limit, Prefix: "a/"}, "a/", "a/b", "a/c/d", "a/c/e")
		k.lists(kvstore.Query{Limit: limit, Prefix: "\xff"}, "\xff", "\xff\xffx", "\xff\xffy")
		k.lists(kvstore.Query{Limit: limit, Start: "a-b", End: "a/c/d"}, "a-b", "a/", "a/b")
		k.lists(kvstore.Query{Limit: limit, Prefix: "a/", Start: "a/c", End: "z"}, "a/c/d", "a/c/e")
		k.lists(kvstore.Query{Limit: limit, Delimiter: "/", End: "b"}, "", "a", "a-b", "a/*", "a0")
		k.lists(kvstore.Query{Limit: limit, Delimiter: "/", Prefix: "a/"}, "a/", "a/b", "a/c/*")
		k.lists(kvstore.Query{Limit: limit, Delimiter: "::", Prefix: "b"}, "b::*")
		k.lists(kvstore.Query{Limit: limit, Delimiter: "\xff", Start: "\x80"}, "\x80", "\xff*")
		k.lists(kvstore.Query{Limit: limit, Start: "b", End: "a"})
		k.lists(kvstore.Query{Limit: limit, Prefix: "none"})
	}
}

func numbered(count int, suffix string) []string {
	keys := make([]string, count)
	for i := range keys {
		keys[i] = fmt.Sprintf("%05d%s", i, suffix)
	}
	return keys
}

func checkLongList(k *checker) {
	keys := numbered(300, strings.Repeat("k", kvstore.MaxKeySize-5))
	k.putEmpty(keys)
	k.lists(kvstore.Query{}, keys...)
	k.lists(kvstore.Query{Start: keys[297] + "\x00", End: keys[298] + "\x00", Prefix: keys[298], Delimiter: keys[0]}, keys[298])
}

func checkDeleteRange(k *checker) {
	keys := numbered(3000, "")
	k.putEmpty(keys)
	k.is(k.DeleteRange(k.ctx, keys[20], keys[10]), nil)
	k.lists(kvstore.Query{}, keys...)
	k.is(k.DeleteRange(k.ctx, keys[2], keys[2998]), nil)
	k.lists(kvstore.Query{}, keys[0], keys[1], keys[2998], keys[2999])
	k.lacks(keys[2])
	k.is(k.DeleteRange(k.ctx, keys[2999], ""), nil)
	k.is(k.DeleteRange(k.ctx, "", keys[1]), nil)
	k.lists(kvstore.Query{}, keys[1], keys[2998])
}
