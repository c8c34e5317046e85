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
// How many messages of a cargo are posted at once.
#define RD_PIECES 4

// Operations that complete together.
typedef struct {
  uint32_t pending;
  struct rd_link *link;
} rd_batch;

// A slot's cargo comes before its reply, in pieces. An empty piece ends it early.
enum { RD_FRAME, RD_PIECE, RD_INVITATION };

typedef struct {
  uint8_t secret[16];
  uint16_t slot, kind;
  // Where in its cargo a piece starts.
  uint32_t offset;
} rd_header;

// Where a slot's cargo goes. The memory is pinned or off the Go heap. With none, cargo is dropped.
typedef struct {
  uintptr_t start;
  size_t length, landed;
  uint8_t ended;
} rd_landing;

// One get or put. The memory at local is pinned or off the Go heap.
typedef struct {
  uintptr_t local;
  size_t length;
  uint64_t remote;
  ucp_mem_h memh;
  ucp_rkey_h rkey;
  ucs_memory_type_t memory;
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
  uint8_t secret[16];
  // UCX may read a header until its send completes.
  rd_header headers[RD_SLOTS], cargo_headers[RD_SLOTS][RD_PIECES];
  rd_batch sends[RD_SLOTS];
  rd_landing landings[RD_SLOTS];
  // Whether the peer waits for the slot's cargo.
  uint8_t invited[RD_SLOTS];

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
void rd_invite(rd_link *link, unsigned slot);
void rd_send_cargo(rd_link *link, unsigned slot, uintptr_t start, size_t offset, size_t end, size_t piece);
void rd_post(rd_link *link, unsigned batch, const rd_op *ops, size_t count, int write, int flush);
unsigned rd_progress(rd_link *link);
void rd_close_endpoint(rd_link *link);

#endif
