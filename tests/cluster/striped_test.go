package cluster

import (
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

func TestAFileLargerThanANodesMemoryMovesThroughTheCommand(t *testing.T) {
	outsideVM(t)
	const size = 64 << 20
	// A stream buffers 16 pieces, which come to one node's memory. That must be well below the limit on the heap.
	address := testutil.TCP.ServeCluster(t, 6, few, "--memory=16MiB", "--replicas=1").Addr()
	content := func() io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{1}), size) }
	path, want := t.TempDir()+"/file", sha256.New()
	file, err := os.Create(path)
	must(t, err)
	_, err = io.Copy(io.MultiWriter(file, want), content())
	must(t, err)
	must(t, file.Close())

	// run also checks the size of the command's heap, which the Go runtime reports at each collection. GOGC makes
	// collections so frequent that one sees the peak.
	run := func(input io.Reader, output io.Writer, args ...string) {
		t.Helper()
		var log strings.Builder
		command := exec.Command(testutil.Program(t, "rdram"), append(args, "--addr", address, "--transport=tcp")...)
		command.Stdin, command.Stdout, command.Stderr = input, output, &log
		command.Env = append(os.Environ(), "GODEBUG=gctrace=1", "GOGC=5")
		if err := command.Run(); err != nil || !strings.Contains(log.String(), " MB") {
			t.Fatalf("%v: %v: %s", args, err, &log)
		}
		for word := range strings.FieldsSeq(log.String()) {
			var before, after, live int
			if n, _ := fmt.Sscanf(word, "%d->%d->%d", &before, &after, &live); n == 3 && live > size>>20/2 {
				t.Fatalf("%v kept %d MiB in its heap", args, live)
			}
		}
	}
	wantFile := func() {
		t.Helper()
		got := sha256.New()
		run(nil, got, "get", "big")
		if string(got.Sum(nil)) != string(want.Sum(nil)) {
			t.Fatal("the value differs from the file")
		}
	}
	// Two such values would not fit, so each delete must have freed the memory when it returns.
	run(nil, nil, "put", "big", path)
	wantFile()
	rdram(t, 0, "rm big --addr "+address)
	run(content(), nil, "put", "big")
	wantFile()
	run(nil, nil, "backup", "", path)
	rdram(t, 0, "rm big --addr "+address)
	run(nil, nil, "restore", path)
	wantFile()
	rdram(t, 0, "stat big --addr "+address, "striped", "64 MiB")
	rdram(t, 1, "put whole --whole "+path+" --addr "+address, "too large")
}

func TestANodeWithADiskTakesAValueLargerThanItsMemory(t *testing.T) {
	outsideVM(t)
	cluster := testutil.TCP.ServeDurableCluster(t, 1, few, "--memory=8MiB")
	c := testutil.TCP.Dial(t, cluster.Addr())
	_, err := c.Put(t.Context(), "big", pattern.New(1, 20<<20))
	must(t, err)
	cluster.Nodes[0].Kill()
	cluster.Restart(0)
	if value, _, err := c.Get(t.Context(), "big"); pattern.Identify(value) != 1 {
		t.Fatalf("the value has %d bytes: %v", len(value), err)
	}
	// The restarted node must learn from its disk whose pieces it has.
	_, err = c.Put(t.Context(), "expires", pattern.New(2, 5<<20), kvstore.TTL(time.Second))
	must(t, err)
	cluster.Nodes[0].Kill()
	cluster.Restart(0)
	testutil.Await(t, "the expired value's pieces to go", func() bool { return testutil.HiddenBytes(t, c) == 20<<20 })
}

func TestASlowWriterAndASlowReaderOutlastTheirLeases(t *testing.T) {
	outsideVM(t)
	// The leases of writers and readers then last for 10 s.
	address := testutil.TCP.Serve(t, "--lease=500ms").Addr
	c := testutil.TCP.Dial(t, address, client.WithStripesAbove(64<<10))
	ctx, value := t.Context(), pattern.New(1, 1<<20)
	path := t.TempDir() + "/file"
	must(t, os.WriteFile(path, value, 0o600))
	_, err := c.Put(ctx, "read", value)
	must(t, err)
	reader, _, err := c.NewReader(ctx, "read")
	must(t, err)
	defer reader.Close()
	must(t, c.Delete(ctx, "read"))
	writer, err := c.NewWriter(ctx, "written")
	must(t, err)
	defer writer.Abort()
	_, err = writer.Write(value)
	must(t, err)

	// This writer begins last, so the other two leases would have expired when its own has. It stores one file, and waits for the other.
	command := exec.Command(testutil.Program(t, "rdram"), "versions", "commit", "name", "--put", "a=-", "--put", "b="+path, "--addr", address)
	dying := testutil.Spawn(t, command)
	staged := func(size uint64) {
		testutil.AwaitCluster(t, address, func(s *proto.StatusResponse) bool { return s.GetCluster().GetStagedBytes() == size })
	}
	staged(2 << 20)
	rdram(t, 0, "status --addr "+address, "2.0 MiB staged", "1.0 MiB retained for readers")
	dying.Kill()
	staged(1 << 20)

	_, err = writer.Commit()
	must(t, err)
	written, _, getErr := c.Get(ctx, "written")
	read, readErr := io.ReadAll(reader)
	if pattern.Identify(written) != 1 || pattern.Identify(read) != 1 {
		t.Fatalf("a value is gone: %v, %v", getErr, readErr)
	}
}
