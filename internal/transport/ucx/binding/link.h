// The C half of a Link. It has the code that runs as a UCX callback or once per operation, so that Go enters C once
// per batch and is never called back. The callbacks record what has happened in rd_link, and Go reads that.
//
// Nothing here locks. Once a link is open, Go holds Link.mu around every call and every access to rd_link.
#ifndef REMOTEDRAM_UCX_LINK_H
#define REMOTEDRAM_UCX_LINK_H

#include <stdint.h>
#include <ucp/api/ucp.h>

#if UCP_API_VERSION < UCP_VERSION(1, 17)
#error "remotedram needs UCX 1.17 or newer"
#endif

#define RD_SLOTS 16
#define RD_BATCHES 32

// A group of operations that are awaited together. pending counts the ones that have not completed.
typedef struct {
  uint32_t pending;
  struct rd_link *link;
} rd_batch;

// What rd_post does with a batch.
enum { RD_GET, RD_PUT, RD_PUT_AND_FLUSH };

// The header of every active message. Its layout is part of the wire protocol.
typedef struct {
  uint8_t secret[16];
  uint32_t slot;
} rd_header;

// One get or put. The memory at local is pinned or off the Go heap.
typedef struct {
  uintptr_t local;
  size_t length;
  uint64_t remote;
  ucp_mem_h memh;
  ucp_rkey_h rkey;
  ucs_memory_type_t memory;
} rd_op;

// A worker with one endpoint. Each slot has an outbox and an inbox of frame_size bytes.
typedef struct rd_link {
  ucp_worker_h worker;
  ucp_ep_h ep;
  // The worker's event descriptor, which UCX owns.
  int fd;
  // The first error. UCS_ERR_INVALID_PARAM also stands for a malformed message. Go destroys the worker when it sees
  // one.
  ucs_status_t failure;

  size_t frame_size;
  char *outbox, *inbox;
  ucp_mem_h outbox_memh;
  uint8_t secret[16];
  // The headers live here because UCX may read one until its send completes.
  rd_header headers[RD_SLOTS];
  rd_batch sends[RD_SLOTS];

  // For each slot, the length of the frame in its inbox plus one, or 0 if the inbox is free.
  uint32_t received[RD_SLOTS];
  // A ring of the slots in which the latest frames arrived. arrived counts all frames so far.
  uint8_t arrivals[RD_SLOTS];
  uint64_t arrived;

  rd_batch batches[RD_BATCHES];
} rd_link;

// Creates the worker. The caller has zeroed the link, and set frame_size, the mailboxes and the secret.
ucs_status_t rd_open(rd_link *link, ucp_context_h context);
// Creates the endpoint to the worker that has this address.
ucs_status_t rd_connect(rd_link *link, const void *address);

// The next two functions only start their operations. rd_send counts them in sends[slot], and rd_post in
// batches[batch]. An error is recorded in failure.

// Sends the first length bytes of the slot's outbox as a frame.
void rd_send(rd_link *link, unsigned slot, size_t length);
// Posts gets or puts. direction is RD_GET, RD_PUT or RD_PUT_AND_FLUSH.
void rd_post(rd_link *link, unsigned batch, const rd_op *ops, size_t count, int direction);

// Drives the worker, which runs the callbacks. Returns 0 if there was nothing to do.
unsigned rd_progress(rd_link *link);
// Closes the endpoint by force, without waiting for the peer.
void rd_close_endpoint(rd_link *link);

#endif
