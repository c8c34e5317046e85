// The parts of the UCX layer that run as callbacks or once per operation, so
// that Go crosses into C once per batch and is never called back.
#ifndef REMOTEDRAM_UCX_LINK_H
#define REMOTEDRAM_UCX_LINK_H

#include <stdint.h>
#include <ucp/api/ucp.h>

#if UCP_API_VERSION < UCP_VERSION(1, 17)
#error "remotedram needs UCX 1.17 or newer"
#endif

#define RD_SLOTS 16
#define RD_BATCHES 32

// Operations that complete together.
typedef struct {
  uint32_t pending;
  struct rd_link *link;
} rd_batch;

typedef struct {
  uint8_t secret[16];
  uint64_t slot;
} rd_header;

// One get or put. The memory at local is pinned or off the Go heap.
typedef struct {
  uintptr_t local;
  size_t length;
  uint64_t remote;
  ucp_mem_h memh;
  ucp_rkey_h rkey;
} rd_op;

// A worker with one endpoint, and a mailbox each way for each slot.
typedef struct rd_link {
  ucp_worker_h worker;
  ucp_ep_h ep;
  int fd;
  // The first thing that went wrong. Nothing is posted afterwards.
  ucs_status_t failure;

  size_t frame_size;
  char *outbox, *inbox;
  ucp_mem_h outbox_memh;
  rd_header headers[RD_SLOTS];
  rd_batch sends[RD_SLOTS];

  // The length of each slot's message plus one, or 0 if there is none.
  uint32_t received[RD_SLOTS];
  // The slots of the latest messages, by their number.
  uint8_t arrivals[RD_SLOTS];
  uint64_t arrived;

  rd_batch batches[RD_BATCHES];
} rd_link;

ucs_status_t rd_open(rd_link *link, ucp_context_h context);
ucs_status_t rd_connect(rd_link *link, const void *address);
void rd_send(rd_link *link, unsigned slot, size_t length);
void rd_post(rd_link *link, unsigned batch, const rd_op *ops, size_t count, int write, int flush);
unsigned rd_progress(rd_link *link);
void rd_close_endpoint(rd_link *link);

#endif
