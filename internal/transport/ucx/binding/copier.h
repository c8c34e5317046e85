// Copies between an accelerator and the host. It uses the UCT transports that UCX itself stages with, such as
// cuda_copy, so remotedram links no vendor's library. Addresses are integers, since they may point into a device.
#ifndef REMOTEDRAM_UCX_COPIER_H
#define REMOTEDRAM_UCX_COPIER_H

#include <stdbool.h>
#include <stdint.h>
#include <uct/api/uct.h>

// A UCT endpoint that is connected to its own interface, so that a put or a get is a local copy. Only one thread may
// use it at a time.
typedef struct {
  ucs_async_context_t *async;
  uct_worker_h worker;
  uct_iface_h iface;
  uct_ep_h ep;
  bool is_cuda;
} rd_copier;

// Host memory that is page-locked for CUDA.
typedef struct {
  uct_mem_h handle;
  // The device whose primary context owns the pin. That context is retained for as long as the pin lasts.
  int device;
} rd_pinned;

// Returns UCS_ERR_UNSUPPORTED for a transport that cannot copy. A copier is never closed.
ucs_status_t rd_copier_open(rd_copier *copier, uct_md_h md, const char *transport, const char *device);
// Reports whether the process has an active primary context of CUDA, which rd_copy enters on a thread that has none.
bool rd_has_active_context(void);
// Returns once the bytes have arrived.
ucs_status_t rd_copy(rd_copier *copier, uintptr_t on_device, uintptr_t host, unsigned length, bool to_device);
// Asks the memory domain for these fields of a range's attributes.
ucs_status_t rd_identify(uct_md_h md, uintptr_t address, size_t length, uint64_t fields, uct_md_mem_attr_t *attributes);
// Reports whether the domain can export a range as a dma-buf. It is always false before UCX 1.14.
bool rd_can_export(uct_md_h md, uintptr_t address, size_t length);
// Page-locks writable host memory for all CUDA devices. md must be cuda_copy's domain. It works on any thread, but
// returns UCS_ERR_NO_DEVICE if the process has no active primary context.
ucs_status_t rd_pin(uct_md_h md, uintptr_t address, size_t length, rd_pinned *pinned);
// Undoes a successful rd_pin. It works on any thread.
void rd_unpin(uct_md_h md, rd_pinned pinned);

#endif
