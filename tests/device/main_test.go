//go:build ucx

// Package device tests clients whose buffers are in an accelerator's memory. The accelerator is a pretend CUDA driver,
// or a real GPU with RDRAM_TEST_CUDA=real.
package device

import (
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/cuda"
	"github.com/remotedram/remotedram/server"
)

var must, wantError = testutil.Must, testutil.WantError

var isReal = os.Getenv("RDRAM_TEST_CUDA") == "real"

// gpus is set by load.
var gpus int

func load(t *testing.T) {
	t.Helper()
	libraries := []string{"libcuda.so.1"}
	if !isReal {
		libraries = []string{testutil.Program(t, "pretend_nvml"), testutil.Program(t, "pretend_cuda")}
	}
	var err error
	gpus, err = cuda.Load(libraries...)
	must(t, err)
}

func onlyPretend(t *testing.T) {
	t.Helper()
	if isReal {
		t.Skip("this test needs the pretend driver's switches")
	}
}

func onEveryPath(t *testing.T, test func(*testing.T, testutil.Path, *client.Client), paths ...testutil.Path) {
	t.Helper()
	load(t)
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 32 << 20, MaxRegion: 6 << 20})
		test(t, path, path.Dial(t, node.Addr()))
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	}, paths...)
}

func newBuffer(t *testing.T, gpu int, host []byte) cuda.Buffer {
	b := cuda.New(gpu%gpus, host)
	t.Cleanup(b.Free)
	return b
}

// debugLog has what is logged until the test ends.
type debugLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func newDebugLog(t *testing.T) *debugLog {
	log, before := new(debugLog), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug})))
	t.Cleanup(func() { slog.SetDefault(before) })
	return log
}

func (l *debugLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *debugLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
