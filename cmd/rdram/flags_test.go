package main

import (
	"reflect"
	"testing"

	"github.com/remotedram/remotedram/kvstore"
)

func TestParseRange(t *testing.T) {
	var bad kvstore.ReadOption
	for text, want := range map[string]kvstore.ReadOption{
		"2:5": kvstore.Range(2, 3), "1K : 2K": kvstore.Range(1024, 1024), ":4": kvstore.Range(0, 4), "7:": kvstore.From(7),
		":": kvstore.From(0), "-16:": kvstore.Suffix(16), "-16": kvstore.Suffix(16),
		"": bad, "5": bad, "5:2": bad, "-4:8": bad, "1:-1": bad, "a:b": bad, "-:": bad,
	} {
		if got, err := parseRange(text); !reflect.DeepEqual(got, want) || (err != nil) != (want == bad) {
			t.Errorf("parseRange(%q) = %+v, %v; want %+v", text, got, err, want)
		}
	}
}
