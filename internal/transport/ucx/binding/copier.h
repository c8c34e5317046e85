// Copies between an accelerator and the host, by the transport that UCX itself stages with.
#ifndef REMOTEDRAM_UCX_COPIER_H
#define REMOTEDRAM_UCX_COPIER_H

#include <stdint.h>
#include <uct/api/uct.h>

// An endpoint that leads to its own interface. It is for one thread at a time.
typedef struct {
  ucs_async_context_t *async;
  uct_worker_h worker;
  uct_iface_h iface;
  uct_ep_h ep;
} rd_copier;

// Returns UCS_ERR_UNSUPPORTED for a transport that cannot copy. A copier is never closed.
ucs_status_t rd_copier_open(rd_copier *copier, uct_md_h md, const char *transport, const char *device);
ucs_status_t rd_copy(rd_copier *copier, uintptr_t on_device, uintptr_t host, unsigned length, int to_device);
ucs_status_t rd_identify(uct_md_h md, uintptr_t address, size_t length, uint64_t fields, uct_md_mem_attr_t *attributes);
void rd_pin(uct_md_h md, uintptr_t address, size_t length);

#endif
