//go:build cgo

package trim

/*
#include <malloc.h>

static void rd_trim(void) {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

static void rd_fix_thresholds(void) {
#ifdef __GLIBC__
  mallopt(M_TRIM_THRESHOLD, 512 << 10);
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
#endif
}
*/
import "C"

func trim() { C.rd_trim() }

// fixThresholds has free itself give back the end of an arena, which malloc_trim does only for the main thread's. Left alone, glibc
// raises the threshold for that to twice the largest block ever freed, so after one of Pebble's write buffers each arena would keep
// up to 16 MiB. Both thresholds are above the size of a frame, so UCX's messages cost no system calls.
func fixThresholds() { C.rd_fix_thresholds() }
