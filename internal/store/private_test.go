package store

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// The second round opens a folder as an earlier release has left it.
func TestAFolderIsClosedToOtherUsers(t *testing.T) {
	config := testConfig(vfs.Default, Async)
	config.Dir = t.TempDir()
	folders := []string{config.Dir}
	for range 2 {
		for _, folder := range folders {
			must(t, os.Chmod(folder, 0o755))
		}
		b, err := openWith(config)
		must(t, err)
		must(t, b.write("k", b.sized(300_000)))
		must(t, b.Close())
		folders = []string{config.Dir, filepath.Join(config.Dir, "pebble"), filepath.Join(config.Dir, "values"), filepath.Join(config.Dir, "intents")}
		for _, folder := range folders {
			info, err := os.Stat(folder)
			must(t, err)
			if info.Mode().Perm() != 0o700 {
				t.Errorf("%s has mode %v", folder, info.Mode())
			}
		}
	}
}
