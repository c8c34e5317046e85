//go:build ucx

#include "link.h"

#include <string.h>

#define AM_ID 0
// These bound the calls of ucp_worker_progress in rd_progress and in rd_close_endpoint.
#define PROGRESS_CALLS 16
#define CLOSE_CALLS 1000000

static void fail(rd_link *link, ucs_status_t status) {
  if (link->failure == UCS_OK) link->failure = status;
}

static void on_error(void *link, ucp_ep_h ep, ucs_status_t status) { fail(link, status); }

static void on_complete(void *request, ucs_status_t status, void *user_data) {
  rd_batch *batch = user_data;
  if (status != UCS_OK) fail(batch->link, status);
  batch->pending--;
  ucp_request_free(request);
}

// Compares in constant time, so that the time taken reveals nothing about the secret.
static int same_secret(const uint8_t *a, const uint8_t *b) {
  uint8_t difference = 0;
  for (int i = 0; i < 16; i++) difference |= a[i] ^ b[i];
  return difference == 0;
}

// Copies a frame to its slot's inbox. Returns 0 if there is no such slot, the frame is too long or the inbox is occupied.
static int receive_frame(rd_link *link, unsigned slot, const void *data, size_t length) {
  if (slot >= RD_SLOTS || length > link->frame_size || link->received[slot] != 0) return 0;
  memcpy(link->inbox + slot * link->frame_size, data, length);
  link->received[slot] = length + 1;
  link->arrivals[link->arrived++ % RD_SLOTS] = slot;
  return 1;
}

static ucs_status_t on_message(void *arg, const void *header_bytes, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param) {
  rd_link *link = arg;
  rd_header header;
  // A message without the session's secret is dropped silently, so that a stranger cannot end the session.
  if (header_length != sizeof header) return UCS_OK;
  memcpy(&header, header_bytes, sizeof header);
  if (!same_secret(header.secret, link->secret)) return UCS_OK;

  // A correct peer sends only eager messages, never by rendezvous.
  if ((param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) || !receive_frame(link, header.slot, data, length)) {
    fail(link, UCS_ERR_INVALID_PARAM);
  }
  return UCS_OK;
}

ucs_status_t rd_open(rd_link *link, ucp_context_h context) {
  for (int i = 0; i < RD_SLOTS; i++) link->sends[i].link = link;
  for (int i = 0; i < RD_BATCHES; i++) link->batches[i].link = link;
  ucp_worker_params_t worker = {
      .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
      .thread_mode = UCS_THREAD_MODE_SERIALIZED,
  };
  ucs_status_t status = ucp_worker_create(context, &worker, &link->worker);
  if (status != UCS_OK) return status;
  ucp_am_handler_param_t handler = {
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = AM_ID,
      .flags = UCP_AM_FLAG_WHOLE_MSG,
      .cb = on_message,
      .arg = link,
  };
  status = ucp_worker_set_am_recv_handler(link->worker, &handler);
  return status != UCS_OK ? status : ucp_worker_get_efd(link->worker, &link->fd);
}

ucs_status_t rd_connect(rd_link *link, const void *address) {
  ucp_ep_params_t params = {
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = address,
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {.cb = on_error, .arg = link},
  };
  return ucp_ep_create(link->worker, &params, &link->ep);
}

// Returns the parameters for an operation whose completion is counted in batch. memh may be NULL.
static ucp_request_param_t in_batch(rd_batch *batch, ucp_mem_h memh) {
  ucp_request_param_t param = {
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
      .cb.send = on_complete,
      .user_data = batch,
      .memh = memh,
  };
  if (memh != NULL) param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  return param;
}

// Counts a started operation in its batch. A NULL request has completed already, and gets no callback.
static void track(rd_batch *batch, ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) {
    fail(batch->link, UCS_PTR_STATUS(request));
  } else if (request != NULL) {
    batch->pending++;
  }
}

void rd_send(rd_link *link, unsigned slot, size_t length) {
  rd_header *header = &link->headers[slot];
  header->slot = slot;
  memcpy(header->secret, link->secret, sizeof link->secret);
  rd_batch *batch = &link->sends[slot];
  ucp_request_param_t param = in_batch(batch, link->outbox_memh);
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = UCP_AM_SEND_FLAG_EAGER;
  track(batch, ucp_am_send_nbx(link->ep, AM_ID, header, sizeof *header, link->outbox + slot * link->frame_size, length, &param));
}

void rd_post(rd_link *link, unsigned index, const rd_op *ops, size_t count, int direction) {
  rd_batch *batch = &link->batches[index];
  const int write = direction != RD_GET;
  for (const rd_op *op = ops; op < ops + count && link->failure == UCS_OK; op++) {
    ucp_request_param_t param = in_batch(batch, op->memh);
    if (op->memory != UCS_MEMORY_TYPE_HOST) {
      // Naming a datatype turns off the shortcut by which UCX would memcpy a small put, which would fault on device
      // memory.
      param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_DATATYPE;
      param.memory_type = op->memory;
      param.datatype = ucp_dt_make_contig(1);
    }
    void *local = (void *)op->local;
    track(batch, write ? ucp_put_nbx(link->ep, local, op->length, op->remote, op->rkey, &param)
                       : ucp_get_nbx(link->ep, local, op->length, op->remote, op->rkey, &param));
  }
  if (direction == RD_PUT_AND_FLUSH && link->failure == UCS_OK) {
    ucp_request_param_t param = in_batch(batch, NULL);
    track(batch, ucp_ep_flush_nbx(link->ep, &param));
  }
}

// This stops as soon as a frame arrives, so that its caller can go on.
unsigned rd_progress(rd_link *link) {
  unsigned calls = 0;
  uint64_t before = link->arrived;
  while (calls < PROGRESS_CALLS && link->arrived == before && ucp_worker_progress(link->worker) != 0) calls++;
  return calls;
}

void rd_close_endpoint(rd_link *link) {
  if (link->ep == NULL) return;
  ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  ucs_status_ptr_t request = ucp_ep_close_nbx(link->ep, &param);
  link->ep = NULL;
  if (!UCS_PTR_IS_PTR(request)) return;
  for (int i = 0; i < CLOSE_CALLS && ucp_request_check_status(request) == UCS_INPROGRESS; i++) {
    ucp_worker_progress(link->worker);
  }
  ucp_request_free(request);
}
