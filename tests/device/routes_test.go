//go:build ucx

package device

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/cuda"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

func wantPattern(t *testing.T, b cuda.Buffer, id uint64) {
	t.Helper()
	if got := pattern.Identify(b.CopyTo(make([]byte, len(b.Bytes)))); got != id {
		t.Fatalf("the device has write %d, want %d", got, id)
	}
}

func wantText(t *testing.T, got any, want string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(got), want) {
		t.Fatalf("got %v, want %q", got, want)
	}
}

func TestThePretendDeviceFaultsOnTheHost(t *testing.T) {
	onlyPretend(t)
	load(t)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { wantText(t, recover(), "invalid memory address") }()
	t.Log(newBuffer(t, 0, []byte{1}).Bytes[0])
}

func TestTheRouteIsChosenAndLogged(t *testing.T) {
	onEveryPath(t, func(t *testing.T, path testutil.Path, c *client.Client) {
		log, size := newDebugLog(t), 5<<20+1
		from, to := newBuffer(t, 0, pattern.New(7, size)), newBuffer(t, 1, make([]byte, size))
		_, err := c.Put(t.Context(), "k", from.Bytes)
		must(t, err)
		_, _, err = c.GetInto(t.Context(), "k", to.Bytes)
		must(t, err)
		wantPattern(t, to, 7)
		want := map[testutil.Path]string{
			testutil.Shm: `direct reason="the node's memory is mapped`, testutil.Emulated: `direct reason="UCX emulates`,
			testutil.UCXOverTCP: `staged reason="the ucx path is two-sided`, testutil.GRPC: `staged reason="the grpc path is two-sided`,
			testutil.TCP:  `staged reason="the tcp path is two-sided`,
			testutil.RDMA: `staged reason="` + path.Devices[strings.LastIndex(path.Devices, ",")+1:] + ` cannot register cuda memory`,
		}[path]
		if isReal && path == testutil.RDMA {
			t.Log(log)
			return
		}
		for gpu := range min(gpus, 2) {
			wantText(t, log, fmt.Sprintf("type=cuda device=GPU%d node=%s route=%s", gpu, c.Path().Address, want))
		}
	}, testutil.All...)
}

func TestStreamsAndReservations(t *testing.T) {
	onEveryPath(t, func(t *testing.T, _ testutil.Path, c *client.Client) {
		const size, cut = 3 << 20, 100
		value := pattern.New(3, size)
		from := newBuffer(t, 0, value).Bytes
		w, err := c.NewWriter(t.Context(), "streamed")
		must(t, err)
		for _, p := range [][]byte{value[:cut], from[cut : 2*cut], value[2*cut : 3*cut], from[3*cut:]} {
			_, err = w.Write(p)
			must(t, err)
		}
		_, err = w.Commit()
		must(t, err)
		for _, key := range []string{"filled", "mapped"} {
			r, err := c.Reserve(t.Context(), key, size)
			must(t, err)
			if key == "mapped" {
				_, err = r.Bytes()
				must(t, err)
			}
			must(t, r.Fill(t.Context(), from[cut:], cut))
			must(t, r.Fill(t.Context(), from[:cut], 0))
			_, err = r.Commit(t.Context())
			must(t, err)
		}
		for _, key := range []string{"streamed", "filled", "mapped"} {
			to := newBuffer(t, 1, make([]byte, size))
			r, _, err := c.NewReader(t.Context(), key)
			must(t, err)
			_, err = io.ReadFull(r, to.Bytes)
			must(t, err)
			must(t, r.Close())
			wantPattern(t, to, 3)
		}
	})
}

func TestAStatedType(t *testing.T) {
	onEveryPath(t, func(t *testing.T, path testutil.Path, c *client.Client) {
		const size = 2 << 20
		_, err := c.Put(t.Context(), "k", newBuffer(t, 0, pattern.New(1, size)).Bytes, kvstore.SrcMemory(kvstore.MemoryROCm))
		wantText(t, err, "UCX has no device for rocm memory, or no driver; found: cuda")
		_, _, err = c.GetInto(t.Context(), "k", make([]byte, 1), kvstore.DstMemory(kvstore.MemoryGaudi))
		wantText(t, err, "no device for gaudi memory")

		// A client that never detects memory types still uses the type that a call states, even if some of the call's
		// parts are on the host.
		plain, err := client.Dial(t.Context(), c.Path().Address, client.WithTransport(path.Transport), client.WithDevices(path.Devices), client.WithHostMemory())
		must(t, err)
		defer plain.Close()
		value, to := pattern.New(2, 2*size), newBuffer(t, 1, make([]byte, 2*size))
		_, err = plain.PutParts(t.Context(), "k", [][]byte{value[:size], newBuffer(t, 0, value[size:]).Bytes}, kvstore.SrcMemory(kvstore.MemoryCUDA))
		must(t, err)
		_, _, err = plain.GetInto(t.Context(), "k", to.Bytes, kvstore.DstMemory(kvstore.MemoryCUDA))
		must(t, err)
		wantPattern(t, to, 2)
	})
}

func TestUCXIsAskedOnceAboutMemoryThatStays(t *testing.T) {
	onlyPretend(t)
	onEveryPath(t, func(t *testing.T, _ testutil.Path, c *client.Client) {
		queries := func(value []byte, opts ...kvstore.WriteOption) int64 {
			before := cuda.Variable("queries").Load()
			_, err := c.Put(t.Context(), "k", value, append(opts, kvstore.IfGeneration(kvstore.Generation{}))...)
			wantError(t, err, kvstore.ErrConflict) // so nothing was copied
			return cuda.Variable("queries").Load() - before
		}
		onDevice, host := newBuffer(t, 0, make([]byte, 1<<20)).Bytes, make([]byte, 100)
		// The process may still remember freed allocations at some of these addresses, so any one part may be the first to ask.
		var asked int
		for part := range slices.Chunk(onDevice, 5000) {
			if queries(part) > 0 {
				asked++
			}
		}
		if asked > 1 {
			t.Errorf("%d parts of one allocation were asked about", asked)
		}
		if queries(host, kvstore.SrcMemory(kvstore.MemoryHost)) != 0 {
			t.Error("memory of a stated type was asked about")
		}
		queries(host)
		if queries(host) == 0 {
			t.Error("an address of the host's was remembered, which a device could come to have")
		}
		registered, err := c.Register(host)
		must(t, err)
		defer registered.Free()
		queries(host)
		if queries(host) != 0 {
			t.Error("registered memory was asked about again")
		}
	}, testutil.Shm)
}

func TestAFailedCopyStoresNothingAndSparesTheSession(t *testing.T) {
	onlyPretend(t)
	onEveryPath(t, func(t *testing.T, _ testutil.Path, c *client.Client) {
		for _, size := range []int{100, 5 << 20} {
			_, err := c.Put(t.Context(), "k", pattern.New(1, size))
			must(t, err)
			reader, _, err := c.NewReader(t.Context(), "k")
			must(t, err)
			b := newBuffer(t, 0, pattern.New(2, size))
			cuda.Variable("copies_fail").Store(1)
			_, putErr := c.Put(t.Context(), "k", b.Bytes)
			_, _, getErr := c.GetInto(t.Context(), "k", b.Bytes)
			cuda.Variable("copies_fail").Store(0)
			wantError(t, putErr, device.ErrUnusable)
			wantError(t, getErr, device.ErrUnusable)
			_, _, err = c.GetInto(t.Context(), "k", b.Bytes)
			must(t, err)
			wantPattern(t, b, 1)
			// A new session could no longer pin this value.
			must(t, c.Delete(t.Context(), "k"))
			_, err = io.ReadAll(reader)
			must(t, err)
			must(t, reader.Close())
		}
	}, testutil.Shm, testutil.TCP, testutil.GRPC, testutil.RDMA)
}

func TestDeadlinesLeaveTheDeviceAlone(t *testing.T) {
	onEveryPath(t, func(t *testing.T, _ testutil.Path, c *client.Client) {
		const size = 7 << 20
		_, err := c.Put(t.Context(), "k", pattern.New(1, size))
		must(t, err)
		for wait := time.Microsecond; wait < 30*time.Millisecond; wait *= 3 {
			// Once the buffer is freed, a late copy would crash.
			b := cuda.New(0, pattern.New(1, size))
			for _, call := range []func(context.Context){
				func(ctx context.Context) { _, _ = c.Put(ctx, "k", b.Bytes) },
				func(ctx context.Context) { _, _, _ = c.GetInto(ctx, "k", b.Bytes) },
			} {
				ctx, cancel := context.WithTimeout(t.Context(), wait)
				call(ctx)
				cancel()
			}
			b.Free()
			value, _, err := c.Get(t.Context(), "k")
			must(t, err)
			if !bytes.Equal(value, pattern.New(1, size)) {
				t.Fatalf("a put that had %v stored other bytes", wait)
			}
		}
	}, testutil.Abrupt...)
}

func TestDoctorShowsTheRoute(t *testing.T) {
	load(t)
	node := testutil.Shm.Start(t, server.Config{Memory: 2 << 20})
	for transport, want := range map[string]string{"shm": "direct, since the node's memory is mapped", "tcp": "staged, since the tcp path is two-sided"} {
		command := exec.Command(testutil.Program(t, "rdram"), "doctor", "--memory=2MiB", "--addr", node.Addr(), "--transport", transport)
		if !isReal {
			command.Env = append(os.Environ(), "LD_LIBRARY_PATH="+filepath.Dir(testutil.Program(t, "pretend_cuda")))
		}
		output, _ := command.CombinedOutput() // other findings may fail it
		wantText(t, string(output), "cuda memory, by UCX's cuda_copy")
		wantText(t, string(output), "cuda memory to "+node.Addr()+": "+want)
	}
}
