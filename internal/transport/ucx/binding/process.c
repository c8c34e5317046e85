//go:build ucx

// Undoes what loading UCX does to a process, before the Go runtime starts.

#include <signal.h>
#include <stddef.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

// In a shared library the Go runtime also starts from a constructor. The priority makes this one run first.
__attribute__((constructor(101))) static void undo_ucx_startup(void) {
  // UCX installs handlers for these signals, which Go needs. It warns when asked to give up a signal that it does not
  // handle, so its warnings are turned off meanwhile.
  static const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGHUP};
  ucs_log_level_t level = ucs_global_opts.log_component.log_level;
  ucs_global_opts.log_component.log_level = UCS_LOG_LEVEL_ERROR;
  for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) ucs_debug_disable_signal(signals[i]);
  ucs_global_opts.log_component.log_level = level;

  // UCX logs to standard output by default, where its lines would mix with a value that a command prints.
  if (*ucs_global_opts.log_file == '\0' && ucs_global_opts_set_value("LOG_FILE", "stderr") == UCS_OK) {
    ucs_log_cleanup();
    ucs_log_init();
  }
}
