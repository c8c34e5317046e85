// The C half of a Worker and its endpoints. It has the code that runs as a UCX callback or once per operation, so that Go
// enters C once per batch and is never called back. The callbacks queue events, and Go takes them.
//
// Nothing here locks. Go holds Worker.mu around every call.
#ifndef REMOTEDRAM_UCX_WORKER_H
#define REMOTEDRAM_UCX_WORKER_H

#include <stdbool.h>
#include <stdint.h>
#include <ucp/api/ucp.h>

#if UCP_API_VERSION < UCP_VERSION(1, 13)
#error "remotedram needs UCX 1.13 or newer"
#endif

// The sizes of a message's header, and of its longest body.
#define RD_HEADER_SIZE 32
#define RD_MAX_BODY (48 << 10)

typedef struct {
  ucp_worker_h handle;
  // The worker's event descriptor, which UCX owns.
  int fd;
  // A datatype that makes UCX copy a body into its own buffers. It would otherwise register each long one.
  ucp_datatype_t copied;
  // The events that Go has not taken yet, the latest first.
  struct rd_event *events;
} rd_worker;

typedef enum {
  // A message has arrived. If status is an error, it broke the limits and has no body.
  RD_MESSAGE,
  // All reads of the batch with this id have ended. status is their first error.
  RD_BATCH_ENDED,
  // The endpoint with this id has failed.
  RD_ENDPOINT_FAILED,
} rd_kind;

// An event is one block from malloc, in which length bytes of body follow this struct. Whoever takes it frees it.
typedef struct rd_event {
  struct rd_event *next;
  rd_worker *worker;
  rd_kind kind;
  ucs_status_t status;
  uint64_t id;
  // Counts a batch's operations that have not ended.
  size_t pending;
  size_t length;
  uint8_t header[RD_HEADER_SIZE];
} rd_event;

typedef struct {
  rd_worker *worker;
  uint64_t id;
  ucp_ep_h handle;
} rd_endpoint;

// One read. The memory at local is pinned or off the Go heap.
typedef struct {
  uintptr_t local;
  size_t length;
  uint64_t remote;
  ucp_mem_h memh;
  ucp_rkey_h rkey;
  ucs_memory_type_t memory;
} rd_op;

// Creates a worker in a zeroed struct. Call rd_close_worker afterwards, even after an error.
ucs_status_t rd_open_worker(rd_worker *worker, ucp_context_h context);
void rd_close_worker(rd_worker *worker);
// Drives the worker, which runs the callbacks. Returns 0 if there was nothing to do.
unsigned rd_progress(rd_worker *worker);

// Connects to the worker that has this address. The caller has set the endpoint's worker and id.
ucs_status_t rd_connect(rd_endpoint *endpoint, const void *address);
// Closes the endpoint by force, without waiting for the peer. Its batches end later, with an error.
void rd_disconnect(rd_endpoint *endpoint);

// Starts sending a copy of a message. Returns whether that needs further progress. A failure becomes an event.
bool rd_send(rd_endpoint *endpoint, const uint8_t *header, const void *body, size_t length);
// Starts a batch of reads. Exactly one event with this id follows.
void rd_read(rd_endpoint *endpoint, uint64_t id, const rd_op *ops, size_t count);

#endif
