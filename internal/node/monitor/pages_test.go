package monitor

import (
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"time"
)

func TestAProfileCollectsGarbageOnlyIfAsked(t *testing.T) {
	pages := http.NewServeMux()
	pages.Handle("/{name}", profiler(true, time.Minute))
	for path, want := range map[string]uint32{"/heap": 0, "/heap?gc=0": 0, "/heap?gc=1": 2} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		answer := httptest.NewRecorder()
		pages.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, path, nil))
		runtime.ReadMemStats(&after)
		if forced := after.NumForcedGC - before.NumForcedGC; answer.Code != http.StatusOK || forced != want {
			t.Errorf("%s gave %d, after %d collections", path, answer.Code, forced)
		}
	}
}
