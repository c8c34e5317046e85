package kvstoretest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// wantList pages through q and compares the entries with want, in which a prefix entry ends with "*".
func (k *checker) wantList(q kvstore.Query, want ...string) {
	k.Helper()
	var got []string
	for range len(want) + 1 {
		page, err := k.List(k.ctx, q)
		k.wantErr(err, nil)
		if q.Limit > 0 && len(page.Entries) > q.Limit {
			k.Fatalf("a page has %d entries; the limit is %d", len(page.Entries), q.Limit)
		}
		for _, entry := range page.Entries {
			if entry.IsPrefix {
				entry.Key += "*"
			}
			got = append(got, entry.Key)
		}
		q.Start = page.Next
		if q.Start == "" {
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
		// Permute the keys, so that the order of the writes differs from the order of the listing. 7919 is prime.
		batch[i*7919%len(keys)].Key = key
	}
	k.wantErr(k.PutBatch(k.ctx, batch), nil)
}

func checkList(k *checker) {
	k.wantList(kvstore.Query{})
	all := []string{"", "a", "a-b", "a/", "a/b", "a/c/d", "a/c/e", "a0", "b::c", "\x80", "\xff", "\xff\xffx", "\xff\xffy"}
	k.putEmpty(all)
	for _, limit := range []int{0, 1, 2, -1} {
		k.wantList(kvstore.Query{Limit: limit}, all...)
		k.wantList(kvstore.Query{Limit: limit, Prefix: "a/"}, "a/", "a/b", "a/c/d", "a/c/e")
		k.wantList(kvstore.Query{Limit: limit, Prefix: "\xff"}, "\xff", "\xff\xffx", "\xff\xffy")
		k.wantList(kvstore.Query{Limit: limit, Start: "a-b", End: "a/c/d"}, "a-b", "a/", "a/b")
		k.wantList(kvstore.Query{Limit: limit, Prefix: "a/", Start: "a/c", End: "z"}, "a/c/d", "a/c/e")
		k.wantList(kvstore.Query{Limit: limit, Delimiter: "/", End: "b"}, "", "a", "a-b", "a/*", "a0")
		k.wantList(kvstore.Query{Limit: limit, Delimiter: "/", Prefix: "a/"}, "a/", "a/b", "a/c/*")
		k.wantList(kvstore.Query{Limit: limit, Delimiter: "::", Prefix: "b"}, "b::*")
		k.wantList(kvstore.Query{Limit: limit, Delimiter: "\xff", Start: "\x80"}, "\x80", "\xff*")
		k.wantList(kvstore.Query{Limit: limit, Start: "b", End: "a"})
		k.wantList(kvstore.Query{Limit: limit, Prefix: "none"})
	}
}

func numbered(count int, suffix string) []string {
	keys := make([]string, count)
	for i := range keys {
		keys[i] = fmt.Sprintf("%05d%s", i, suffix)
	}
	return keys
}

// checkLongList lists keys of the greatest length, with bounds that are one byte longer still.
func checkLongList(k *checker) {
	keys := numbered(300, strings.Repeat("k", kvstore.MaxKeySize-5))
	k.putEmpty(keys)
	k.wantList(kvstore.Query{}, keys...)
	k.wantList(kvstore.Query{Start: keys[297] + "\x00", End: keys[298] + "\x00", Prefix: keys[298], Delimiter: keys[0]}, keys[298])
}

func checkDeleteRange(k *checker) {
	keys := numbered(3000, "")
	k.putEmpty(keys)
	k.wantErr(k.DeleteRange(k.ctx, keys[20], keys[10]), nil)
	k.wantList(kvstore.Query{}, keys...)
	k.wantErr(k.DeleteRange(k.ctx, keys[2], keys[2998]), nil)
	k.wantList(kvstore.Query{}, keys[0], keys[1], keys[2998], keys[2999])
	k.wantMissing(keys[2])
	k.wantErr(k.DeleteRange(k.ctx, keys[2999], ""), nil)
	k.wantErr(k.DeleteRange(k.ctx, "", keys[1]), nil)
	k.wantList(kvstore.Query{}, keys[1], keys[2998])
}
