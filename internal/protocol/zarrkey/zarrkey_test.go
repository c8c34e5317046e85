package zarrkey

import (
	"slices"
	"strings"
	"testing"
)

func TestOwnersFollowEveryChunkKeyEncoding(t *testing.T) {
	for key, want := range map[string]string{
		"a/c/0/12":       "a/c/0/zarr.json a/c/0/.zarray a/c/zarr.json a/c/.zarray a/zarr.json",
		"a/c.0.12":       "a/zarr.json",
		"a/c":            "a/zarr.json",
		"a/3.4":          "a/zarr.json a/.zarray",
		"3/4":            "3/zarr.json 3/.zarray zarr.json .zarray",
		"a/.zattrs":      "a/.zarray",
		".zarray":        "zarr.json .zarray",
		"a/c.txt":        "",
		"a/007":          "",
		"a/1.":           "",
		"a/1x1":          "",
		"a/":             "",
		"a/my-zarr.json": "",
		"a/12345678901":  "",
	} {
		if got := strings.Join(Owners(key), " "); got != want {
			t.Errorf("the owners of %q are %q; want %q", key, got, want)
		}
	}
}

func TestACopyRefusesOnlyWhatItsArraysWouldRead(t *testing.T) {
	var c Copy
	for _, key := range []string{"g/zarr.json", "g/a/zarr.json", "g/a/c/0", "g-2/.zarray", "notes"} {
		c.Add(key)
	}
	if got := c.Folders(); !slices.Equal(got, []string{"g-2/", "g/"}) {
		t.Errorf("the folders are %q", got)
	}
	for key, refused := range map[string]bool{
		"g/a/c/0": false, "g/a/README": false, "g/other/c/1": false, "g/other/zarr.json": false,
		"g/a/c/1": true, "g/a/.zarray": true, "g-2/0.0": true, "g-2/.zattrs": true,
	} {
		if err := c.Check(key); (err != nil) != refused {
			t.Errorf("%q gave %v", key, err)
		}
	}
}
