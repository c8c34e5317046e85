//go:build ucx

package nohooks

/*
#cgo LDFLAGS: -lucm
#include <ucm/api/ucm.h>

// UCM starts only once, so this start takes the place of the one in libucs's constructor.
static void start_without_hooks(void) {
  ucm_global_config_t options = ucm_global_opts;
  options.enable_events = 0;
  ucm_set_global_opts(&options);
}

__attribute__((used, section(".preinit_array"))) static void (*before_libraries)(void) = start_without_hooks;
*/
import "C"
