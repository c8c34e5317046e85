package parse

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

func TestSize(t *testing.T) {
	for text, want := range map[string]int64{
		"4GiB": 4 << 30, "4G": 4 << 30, "4 gb": 4 << 30, " 4Gi ": 4 << 30, "1.5m": 3 << 19, ".5k": 512,
		"100": 100, "100 B": 100, "0": 0, "1,048,576": 1 << 20, "1_000": 1000, "2tb": 2 << 40,
		"": -1, "G": -1, "-1": -1, "1,5G": -1, "4 GG": -1, "1e9": -1, "99999P": -1, "9223372036854775808": -1,
	} {
		if got, err := Size(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("Size(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
}

func TestSizes(t *testing.T) {
	if got, err := Sizes("100, 4 kb 1MiB,"); err != nil || !reflect.DeepEqual(got, []int64{100, 4 << 10, 1 << 20}) {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := Sizes(" "); err == nil {
		t.Error("an empty list was accepted")
	}
}

func TestAddresses(t *testing.T) {
	for text, want := range map[string]string{
		"a:1,b:2": "a:1 b:2", " a, b:2 ,": "a:7400 b:2", "7401": "127.0.0.1:7401", ":0": ":0",
		"::1": "[::1]:7400", "[::1]": "[::1]:7400", "[::1]:9": "[::1]:9", "rdram://node-1.x:5/": "node-1.x:5",
		"": "", ",": "", "a:b": "", "a:70000": "", "http://a:1": "", "a:": "", "a\x1b:1": "",
	} {
		if got, _ := Addresses(text); strings.Join(got, " ") != want {
			t.Errorf("Addresses(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestRange(t *testing.T) {
	var bad kvstore.ReadOption
	for text, want := range map[string]kvstore.ReadOption{
		"2:5": kvstore.Range(2, 3), "1K : 2K": kvstore.Range(1024, 1024), ":4": kvstore.Range(0, 4), "7:": kvstore.From(7),
		":": kvstore.From(0), "-16:": kvstore.Suffix(16), "-16": kvstore.Suffix(16),
		"": bad, "5": bad, "5:2": bad, "-4:8": bad, "1:-1": bad, "a:b": bad, "-:": bad,
	} {
		if got, err := Range(text); !reflect.DeepEqual(got, want) || (err != nil) != (want == bad) {
			t.Errorf("Range(%q) = %+v, %v; want %+v", text, got, err, want)
		}
	}
}

func TestDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90": 90 * time.Second, "1h30m": 90 * time.Minute, " 1.5 H ": 90 * time.Minute, "7 days": 168 * time.Hour, "1w 2d": 216 * time.Hour, "250ms": time.Second / 4,
		"": -1, "h": -1, "-5s": -1, "1h30": -1, "3 fortnights": -1, "99999999999d": -1,
	} {
		if got, err := Duration(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q gave %v, %v", text, got, err)
		}
	}
}
