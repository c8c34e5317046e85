package replay

import (
	"reflect"
	"strings"
	"testing"
)

func TestATraceIsReadAsEditorsSaveIt(t *testing.T) {
	for _, text := range []string{
		`{"timestamp": 0, "hash_ids": [0, 1]}` + "\n" + `{"hash_ids": [0, 2]}`,
		"\ufeff" + `{"hash_ids": [0, 1]}` + "\r\n\r\n" + `{"hash_ids": [0, 2]}` + "\r\n",
	} {
		if trace, err := Read(strings.NewReader(text)); err != nil || !reflect.DeepEqual(trace, Trace{{0, 1}, {0, 2}}) {
			t.Errorf("%q gave %v, %v", text, trace, err)
		}
	}
}

func TestABadTraceNamesItsFault(t *testing.T) {
	for text, want := range map[string]string{
		"":                               "no blocks",
		`{"hash_ids": []}`:               "no blocks",
		`{"hash_ids": [1]} {"other": 1}`: "request 2 has no hash_ids",
		`{"hash_ids": [1]} {"hash_ids"`:  "request 2 is not",
		`{"hash_ids": ["a"]}`:            "request 1 is not",
	} {
		if _, err := Read(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

func TestLRUEvictsTheEndOfTheOldestPrompt(t *testing.T) {
	// The second request evicts 3, the third 5, and the fourth 3 again.
	trace := Trace{{1, 2, 3}, {4, 5}, {1, 2, 3}, {4, 5}}
	if rate, _ := trace.HitRate(LRU(4)); rate != 0.3 {
		t.Errorf("the hit rate is %v", rate)
	}
}

func TestABlockAfterAGapIsNotUsable(t *testing.T) {
	trace := Trace{{1, 2, 3}, {1, 4}}
	if share := trace.Usable(map[int64]bool{1: true, 3: true, 4: true, 5: true}); share != 0.5 {
		t.Errorf("%v of the blocks are usable", share)
	}
}
