//go:build cgo

package trim

/*
#include <malloc.h>

static void rd_trim(void) {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}
*/
import "C"

func trim() { C.rd_trim() }
