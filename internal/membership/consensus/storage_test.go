package consensus

import (
	"encoding/hex"
	"errors"
	"maps"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/raft"
)

func openStorage(t *testing.T, disk *Disk, era uint64) *storage {
	t.Helper()
	s, err := disk.open(GroupSpec{Cluster: 7, Era: era, Lease: time.Second, Former: []string{"a:1"}})
	must(t, err)
	return s
}

// fillStorage leaves entry 12 of term 3, a vote in that term, and a snapshot up to entry 11.
func fillStorage(t *testing.T, s *storage) {
	t.Helper()
	must(t, s.SetUint64([]byte(currentTermKey), 3))
	must(t, s.SetUint64([]byte(voteTermKey), 3))
	must(t, s.Set([]byte(candidateKey), []byte("c")))
	must(t, s.StoreLogs([]*raft.Log{{Index: 11, Term: 2}, {Index: 12, Term: 3, Type: raft.LogNoop, Data: []byte("d")}, {Index: 13, Term: 3}}))
	sink, err := s.Create(1, 11, 2, raft.Configuration{Servers: []raft.Server{{ID: "i", Address: "a"}}}, 1, nil)
	must(t, err)
	_, err = sink.Write([]byte("m"))
	must(t, err)
	must(t, sink.Close())
	must(t, s.DeleteRange(13, 13))
	must(t, s.DeleteRange(1, 11))
}

// These bytes are part of the data folder's format.
func TestNotesKeepTheirEncoding(t *testing.T) {
	f := newFolder()
	written := openStorage(t, f.open(t), 2)
	fillStorage(t, written)
	got := map[string]string{}
	for name, note := range f.notes {
		got[name] = hex.EncodeToString(note)
	}
	const pad = "00000000000000"
	want := map[string]string{
		"cluster/raft/group":  "07" + pad + "02" + pad + "00ca9a3b00000000" + "00" + pad + "03" + pad + "613a31",
		"cluster/raft/vote":   "03" + pad + "03" + pad + "01" + pad + "63",
		"cluster/raft/log/12": "03" + pad + "01" + pad + "01" + pad + "64",
		"cluster/raft/snapshot": "0b" + pad + "02" + pad + "01" + pad +
			"24" + pad + "81a7536572766572739183a741646472657373a161a24944a169a8537566667261676500" + "01" + pad + "6d",
	}
	if !maps.Equal(got, want) {
		t.Errorf("the notes are %v, want %v", got, want)
	}

	read := openStorage(t, f.open(t), 2)
	if !reflect.DeepEqual([]any{read.spec, read.vote, read.entries, read.snapshot}, []any{written.spec, written.vote, written.entries, written.snapshot}) {
		t.Errorf("read %+v, want %+v", read, written)
	}
}

func TestANoteThatEndsTooSoonIsRefused(t *testing.T) {
	f := newFolder()
	fillStorage(t, openStorage(t, f.open(t), 2))
	for name, note := range f.notes {
		damaged := maps.Clone(f.notes)
		damaged[name] = note[:len(note)-1]
		if _, err := OpenDisk(damaged, f.sync); !errors.Is(err, errShortNote) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestALaterEraReplacesAllNotes(t *testing.T) {
	f := newFolder()
	fillStorage(t, openStorage(t, f.open(t), 2))
	disk := f.open(t)
	old := openStorage(t, disk, 2)
	must(t, old.StoreLog(&raft.Log{Index: 13, Term: 3}))
	openStorage(t, disk, 3)
	if err := old.StoreLog(&raft.Log{Index: 14, Term: 3}); !errors.Is(err, errSuperseded) {
		t.Errorf("the earlier era could write: %v", err)
	}
	if names := slices.Collect(maps.Keys(f.notes)); !slices.Equal(names, []string{groupNote}) {
		t.Errorf("the notes are %v", names)
	}
	if _, err := f.open(t).open(GroupSpec{Cluster: 7, Era: 2}); err == nil {
		t.Error("the earlier era could start again")
	}
}
