//go:build ucx

#include "probe.h"

#include <ucp/api/ucp_version.h>
#include <ucs/async/async_fwd.h>

bool rd_takes_dmabuf(const uct_md_attr_t *attributes) {
#if UCP_API_VERSION >= UCP_VERSION(1, 14)
  return attributes->cap.flags & UCT_MD_FLAG_REG_DMABUF;
#else
  return false;
#endif
}

static bool interface_raises_events(uct_md_h md, uct_worker_h worker, const char *transport, const char *device) {
  uct_iface_config_t *config;
  if (uct_md_iface_config_read(md, transport, NULL, NULL, &config) != UCS_OK) return false;
  uct_iface_params_t params = {
      .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
      .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
      .mode.device = {.tl_name = transport, .dev_name = device},
  };
  uct_iface_h iface;
  ucs_status_t status = uct_iface_open(md, worker, &params, config, &iface);
  uct_config_release(config);
  if (status != UCS_OK) return false;
  uct_iface_attr_t attributes;
  status = uct_iface_query(iface, &attributes);
  uct_iface_close(iface);
  return status == UCS_OK && (attributes.cap.event_flags & UCT_IFACE_FLAG_EVENT_RECV);
}

bool rd_raises_events(uct_md_h md, const char *transport, const char *device) {
  ucs_async_context_t *async;
  if (ucs_async_context_create(UCS_ASYNC_MODE_THREAD_MUTEX, &async) != UCS_OK) return false;
  bool raises = false;
  uct_worker_h worker;
  if (uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker) == UCS_OK) {
    raises = interface_raises_events(md, worker, transport, device);
    uct_worker_destroy(worker);
  }
  ucs_async_context_destroy(async);
  return raises;
}
