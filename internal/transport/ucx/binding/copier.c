//go:build ucx

#include "copier.h"

#include <string.h>
#include <ucs/async/async_fwd.h>

#define MAX_ADDRESS 256

static ucs_status_t open_interface(rd_copier *copier, uct_md_h md, const char *transport, const char *device) {
  uct_iface_config_t *config;
  ucs_status_t status = uct_md_iface_config_read(md, transport, NULL, NULL, &config);
  if (status != UCS_OK) return status;
  if (strcmp(transport, "rocm_copy") == 0) {
    // Below these thresholds, rocm_copy would have the CPU touch the device's memory.
    (void)uct_config_modify(config, "H2D_THRESH", "0");
    (void)uct_config_modify(config, "D2H_THRESH", "0");
  }
  uct_iface_params_t params = {
      .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
      .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
      .mode.device = {.tl_name = transport, .dev_name = device},
  };
  status = uct_iface_open(md, copier->worker, &params, config, &copier->iface);
  uct_config_release(config);
  return status;
}

static ucs_status_t connect_to_itself(rd_copier *copier) {
  const uint64_t needed = UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_GET_SHORT | UCT_IFACE_FLAG_CONNECT_TO_IFACE;
  uct_iface_attr_t attributes;
  ucs_status_t status = uct_iface_query(copier->iface, &attributes);
  if (status != UCS_OK) return status;
  if ((attributes.cap.flags & needed) != needed || attributes.device_addr_len > MAX_ADDRESS || attributes.iface_addr_len > MAX_ADDRESS) {
    return UCS_ERR_UNSUPPORTED;
  }
  _Alignas(16) char device[MAX_ADDRESS], iface[MAX_ADDRESS];
  uct_ep_params_t params = {
      .field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR,
      .iface = copier->iface,
      .dev_addr = (uct_device_addr_t *)device,
      .iface_addr = (uct_iface_addr_t *)iface,
  };
  status = uct_iface_get_device_address(copier->iface, (uct_device_addr_t *)device);
  if (status == UCS_OK) status = uct_iface_get_address(copier->iface, (uct_iface_addr_t *)iface);
  return status != UCS_OK ? status : uct_ep_create(&params, &copier->ep);
}

ucs_status_t rd_copier_open(rd_copier *copier, uct_md_h md, const char *transport, const char *device) {
  *copier = (rd_copier){0};
  ucs_status_t status = ucs_async_context_create(UCS_ASYNC_MODE_THREAD_MUTEX, &copier->async);
  if (status == UCS_OK) status = uct_worker_create(copier->async, UCS_THREAD_MODE_SERIALIZED, &copier->worker);
  if (status == UCS_OK) status = open_interface(copier, md, transport, device);
  if (status == UCS_OK) status = connect_to_itself(copier);
  if (status == UCS_OK) return UCS_OK;
  if (copier->iface != NULL) uct_iface_close(copier->iface);
  if (copier->worker != NULL) uct_worker_destroy(copier->worker);
  if (copier->async != NULL) ucs_async_context_destroy(copier->async);
  return status;
}

// On these transports a "short" operation has no size limit, and has completed when the call returns.
ucs_status_t rd_copy(rd_copier *copier, uintptr_t on_device, uintptr_t host, unsigned length, bool to_device) {
  return to_device ? uct_ep_put_short(copier->ep, (void *)host, length, on_device, UCT_INVALID_RKEY)
                   : uct_ep_get_short(copier->ep, (void *)host, length, on_device, UCT_INVALID_RKEY);
}

ucs_status_t rd_identify(uct_md_h md, uintptr_t address, size_t length, uint64_t fields, uct_md_mem_attr_t *attributes) {
  attributes->field_mask = fields;
  return uct_md_mem_query(md, (void *)address, length, attributes);
}

void rd_pin(uct_md_h md, uintptr_t address, size_t length) {
  uct_mem_h never_released;
  (void)uct_md_mem_reg(md, (void *)address, length, UCT_MD_MEM_ACCESS_ALL | UCT_MD_MEM_FLAG_HIDE_ERRORS, &never_released);
}
