package parse

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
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

func TestFileIsTheSameInEveryEncoding(t *testing.T) {
	for name, data := range map[string]string{
		"UTF-8":             "a é\nb",
		"UTF-8 with a mark": "\ufeffa é \r\nb\r\n",
		"two files joined":  "\ufeffa é\n\ufeffb\n",
		"UTF-16LE":          "\xff\xfea\x00 \x00\xe9\x00\r\x00\n\x00b\x00",
		"UTF-16BE":          "\xfe\xff\x00a\x00 \x00\xe9\x00\r\x00b",
	} {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, []byte(data), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := File(path); err != nil || got != "a é\nb\n" {
			t.Errorf("%s gave %q, %v", name, got, err)
		}
	}
}
