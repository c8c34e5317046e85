package chaos

import (
	"archive/zip"
	"fmt"
	"os"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
)

// The archive has the folders 0, 1 and 2 of a trio of the last release with format 1. It was killed after
// the keys k0 to k19 were put, with their names as values, and flushed. Such folders have no Raft state.
func TestAClusterOfFormat1RestartsOnceAllAreBack(t *testing.T) {
	archive, err := zip.OpenReader("testdata/format1_cluster.zip")
	testutil.Must(t, err)
	defer archive.Close()
	s, folders := newTrio(t), t.TempDir()
	testutil.Must(t, os.CopyFS(folders, archive))
	serve := func(host int) { s.serve(host, "--data-dir", fmt.Sprint(folders, "/", host)) }
	wantKeys := func(host int) {
		for i := range 20 {
			key := fmt.Sprint("k", i)
			if value, err := s.run(host, "get", key); value != key {
				t.Fatalf("%s is %q: %v", key, value, err)
			}
		}
	}
	serve(0)
	serve(1)
	s.await(0, "with their data folders: "+s.address(2)+";")
	serve(2)
	s.await(0, "healthy", "3 of 3 nodes up")
	wantKeys(0)

	// From now on a majority is enough.
	for _, node := range s.nodes {
		node.Kill()
	}
	serve(1)
	serve(2)
	s.await(1, "degraded", s.address(0)+" is down")
	wantKeys(1)
}
