//go:build ucx

// Undoes what loading UCX does to a process, before the Go runtime starts.

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

// UCX logs to standard output, where it would mix with a value being read.
static ucs_log_func_rc_t log_to_stderr(const char *file, unsigned line, const char *function,
                                       ucs_log_level_t level, const ucs_log_component_config_t *component,
                                       const char *format, va_list arguments) {
  char message[1024];
  vsnprintf(message, sizeof message, format, arguments);
  fprintf(stderr, "UCX %s: %s\n", level < UCS_LOG_LEVEL_LAST ? ucs_log_level_names[level] : "", message);
  return UCS_LOG_FUNC_RC_STOP;
}

__attribute__((constructor)) static void tame_ucx(void) {
  // Go needs these signals. UCX warns about one that it does not handle.
  static const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGHUP};
  ucs_log_level_t level = ucs_global_opts.log_component.log_level;
  ucs_global_opts.log_component.log_level = UCS_LOG_LEVEL_ERROR;
  for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) ucs_debug_disable_signal(signals[i]);
  ucs_global_opts.log_component.log_level = level;

  if (getenv("UCX_LOG_FILE") == NULL) ucs_log_push_handler(log_to_stderr);
}
