package store

import (
	"errors"
	"fmt"
	"maps"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/remotedram/remotedram/kvstore"
)

// damageFirstFile flips a bit in the first large value that was saved.
func damageFirstFile(t *testing.T, files vfs.FS) {
	const path = "/data/values/0/1"
	content := readAll(t, files, path)
	content[len(content)/2] ^= 1
	writeAll(t, files, path, content)
}

// scrub returns the keys that one pass reports, and the bytes that it read.
func (b *testStore) scrub(t *testing.T) (damaged map[string]kvstore.Generation, read int64) {
	damaged = map[string]kvstore.Generation{}
	must(t, b.Scrub(t.Context(), func(bytes int64) { read += bytes }, func(key string, generation kvstore.Generation) { damaged[key] = generation }))
	return damaged, read
}

func TestTheScrubChecksEveryValueAndNamesTheDamagedOne(t *testing.T) {
	files := vfs.NewMem()
	b := mustOpen(t, files, Async)
	large := b.sized(300_000)
	must(t, b.write("the last key", large))
	total := int64(large.size)
	for i := range 2*scrubPage + 10 {
		v := b.sized(sizes[i%3])
		must(t, b.write(fmt.Sprint(i), v))
		total += int64(v.size)
	}
	must(t, b.Flush(t.Context()))
	if damaged, read := b.scrub(t); len(damaged) > 0 || read != total || b.Stats().Disk.GetScrubbedBytes() != uint64(total) {
		t.Fatalf("a sound folder of %d bytes had %d read, and %v damaged", total, read, damaged)
	}
	must(t, b.Close())

	damageFirstFile(t, files)
	b = mustOpen(t, files, Async)
	defer func() { must(t, b.Close()) }()
	if damaged, _ := b.scrub(t); !maps.Equal(damaged, map[string]kvstore.Generation{"the last key": large.generation}) {
		t.Errorf("the scrub found %v", damaged)
	}
	if _, err := b.read("the last key"); !errors.Is(err, kvstore.ErrDataLost) {
		t.Errorf("a read of the damaged value gave %v", err)
	}
}

func TestTheScrubRepairsAValueFromMemory(t *testing.T) {
	files := vfs.NewMem()
	b := mustOpen(t, files, Sync)
	v := b.sized(300_000)
	must(t, b.write("k", v))
	damageFirstFile(t, files)
	if damaged, _ := b.scrub(t); len(damaged) > 0 || b.Stats().Disk.GetDamagedReads() != 1 {
		t.Errorf("the scrub gave up %v, and the status is %v", damaged, b.Stats().Disk)
	}
	must(t, b.Close())
	if _, found := reopen(t, files, "first"); !maps.Equal(found, contents{"k": v}) {
		t.Errorf("the folder has %v", found)
	}
	if names, _ := files.List("/data/values/0"); len(names) != 1 {
		t.Errorf("one value has the files %q", names)
	}
}

func TestTheScrubDoesNotTakeAReplacedValueForDamage(t *testing.T) {
	b := mustOpen(t, vfs.NewMem(), Sync)
	defer func() { must(t, b.Close()) }()
	must(t, b.write("a", b.sized(300_000)))
	must(t, b.write("b", b.sized(300_000)))
	replace := func(int64) {
		must(t, b.write("a", b.sized(300_000)))
		must(t, b.write("b", value{}))
	}
	must(t, b.Scrub(t.Context(), replace, func(key string, _ kvstore.Generation) { t.Errorf("%s is reported as damaged", key) }))
	if n := b.Stats().Disk.GetDamagedReads(); n > 0 {
		t.Errorf("%d reads found damage", n)
	}
}
