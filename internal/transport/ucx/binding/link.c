//go:build ucx

#include "link.h"

#include <string.h>

#define AM_ID 0
// Bounds on the calls of ucp_worker_progress in one crossing from Go.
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

static int same_secret(const uint8_t *a, const uint8_t *b) {
  uint8_t difference = 0;
  for (int i = 0; i < 16; i++) difference |= a[i] ^ b[i];
  return difference == 0;
}

static int take_frame(rd_link *link, unsigned slot, const void *data, size_t length) {
  if (length > link->frame_size || link->received[slot] != 0) return 0;
  memcpy(link->inbox + slot * link->frame_size, data, length);
  link->received[slot] = length + 1;
  link->arrivals[link->arrived++ % RD_SLOTS] = slot;
  return 1;
}

static int take_piece(rd_landing *landing, size_t offset, const void *data, size_t length) {
  if (landing->start == 0) return 1;
  if (offset != landing->landed || length > landing->length - offset) return 0;
  if (length > 0) memcpy((char *)landing->start + offset, data, length);
  landing->landed += length;
  landing->ended = length == 0 || landing->landed == landing->length;
  return 1;
}

// Returns 0 for a message that no correct peer sends.
static int take(rd_link *link, const rd_header *header, const void *data, size_t length) {
  if (header->slot >= RD_SLOTS) return 0;
  switch (header->kind) {
    case RD_FRAME:
      return take_frame(link, header->slot, data, length);
    case RD_PIECE:
      return take_piece(&link->landings[header->slot], header->offset, data, length);
    case RD_INVITATION:
      link->invited[header->slot] = 1;
      return 1;
    default:
      return 0;
  }
}

static ucs_status_t on_message(void *arg, const void *header_bytes, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param) {
  rd_link *link = arg;
  rd_header header;
  // A stranger's message is dropped, so that it cannot end the session.
  if (header_length != sizeof header) return UCS_OK;
  memcpy(&header, header_bytes, sizeof header);
  if (!same_secret(header.secret, link->secret)) return UCS_OK;

  if ((param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) || !take(link, &header, data, length)) {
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

static void track(rd_batch *batch, ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) {
    fail(batch->link, UCS_PTR_STATUS(request));
  } else if (request != NULL) {
    batch->pending++;
  }
}

static rd_header *label(rd_link *link, rd_header *header, unsigned slot, unsigned kind, size_t offset) {
  *header = (rd_header){.slot = slot, .kind = kind, .offset = offset};
  memcpy(header->secret, link->secret, sizeof link->secret);
  return header;
}

static void send_message(rd_link *link, const rd_header *header, const void *data, size_t length, ucp_mem_h memh) {
  rd_batch *batch = &link->sends[header->slot];
  ucp_request_param_t param = in_batch(batch, memh);
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = UCP_AM_SEND_FLAG_EAGER;
  track(batch, ucp_am_send_nbx(link->ep, AM_ID, header, sizeof *header, data, length, &param));
}

void rd_send(rd_link *link, unsigned slot, size_t length) {
  send_message(link, label(link, &link->headers[slot], slot, RD_FRAME, 0), link->outbox + slot * link->frame_size, length,
               link->outbox_memh);
}

void rd_invite(rd_link *link, unsigned slot) {
  send_message(link, label(link, link->cargo_headers[slot], slot, RD_INVITATION, 0), NULL, 0, NULL);
}

void rd_send_cargo(rd_link *link, unsigned slot, uintptr_t start, size_t offset, size_t end, size_t piece) {
  rd_header *header = link->cargo_headers[slot];
  do {
    size_t n = end - offset < piece ? end - offset : piece;
    send_message(link, label(link, header++, slot, RD_PIECE, offset), (char *)start + offset, n, NULL);
    offset += n;
  } while (offset < end && link->failure == UCS_OK);
}

void rd_post(rd_link *link, unsigned index, const rd_op *ops, size_t count, int write, int flush) {
  rd_batch *batch = &link->batches[index];
  for (const rd_op *op = ops; op < ops + count && link->failure == UCS_OK; op++) {
    ucp_request_param_t param = in_batch(batch, op->memh);
    if (op->memory != UCS_MEMORY_TYPE_HOST) {
      // A datatype turns off the shortcut by which UCX would memcpy a small put.
      param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_DATATYPE;
      param.memory_type = op->memory;
      param.datatype = ucp_dt_make_contig(1);
    }
    void *local = (void *)op->local;
    track(batch, write ? ucp_put_nbx(link->ep, local, op->length, op->remote, op->rkey, &param)
                       : ucp_get_nbx(link->ep, local, op->length, op->remote, op->rkey, &param));
  }
  if (flush && link->failure == UCS_OK) {
    ucp_request_param_t param = in_batch(batch, NULL);
    track(batch, ucp_ep_flush_nbx(link->ep, &param));
  }
}

// It stops at a frame, since over TCP the call that finds nothing more is a system call.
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
