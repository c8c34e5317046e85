//go:build ucx

#include "worker.h"

#include <stdlib.h>
#include <string.h>

#define AM_ID 0
// Bounds the calls of ucp_worker_progress in one rd_progress.
#define PROGRESS_CALLS 16
// A shorter body is below the size from which UCX registers a buffer, so it can take UCX's quickest protocol.
#define COPIED_FROM 512

static void *body_of(const rd_event *event) { return (void *)(event + 1); }

// Like Go's own allocator, this ends the process if there is no memory.
static rd_event *new_event(rd_worker *worker, rd_kind kind, uint64_t id, const void *body, size_t length) {
  rd_event *event = malloc(sizeof *event + length);
  if (event == NULL) abort();
  *event = (rd_event){.worker = worker, .kind = kind, .status = UCS_OK, .id = id, .length = length};
  if (length > 0) memcpy(body_of(event), body, length);
  return event;
}

// This is atomic because UCX has a thread of its own, on which it connects endpoints and may end their operations.
static void queue(rd_event *event) {
  rd_event **head = &event->worker->events;
  event->next = __atomic_load_n(head, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(head, &event->next, event, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
  }
}

static ucs_status_t on_message(void *worker, const void *header, size_t header_length, void *body, size_t length,
                               const ucp_am_recv_param_t *param) {
  if (header_length != RD_HEADER_SIZE) return UCS_OK;
  // A correct peer sends only eager messages, never by rendezvous.
  bool valid = length <= RD_MAX_BODY && !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
  rd_event *event = new_event(worker, RD_MESSAGE, 0, body, valid ? length : 0);
  memcpy(event->header, header, RD_HEADER_SIZE);
  if (!valid) event->status = UCS_ERR_INVALID_PARAM;
  queue(event);
  return UCS_OK;
}

// These implement the datatype rd_worker.copied. Its buffer, and its state while it is packed, is an event.
static void *start_pack(void *context, const void *event, size_t count) { return (void *)event; }
static size_t packed_size(void *event) { return ((rd_event *)event)->length; }
static void finish_pack(void *event) {}

static size_t pack(void *event, size_t offset, void *to, size_t room) {
  size_t left = packed_size(event) - offset;
  size_t length = left < room ? left : room;
  memcpy(to, (char *)body_of(event) + offset, length);
  return length;
}

ucs_status_t rd_open_worker(rd_worker *worker, ucp_context_h context) {
  static const ucp_generic_dt_ops_t copying = {.start_pack = start_pack, .packed_size = packed_size, .pack = pack, .finish = finish_pack};
  ucs_status_t status = ucp_dt_create_generic(&copying, NULL, &worker->copied);
  if (status != UCS_OK) return status;
  ucp_worker_params_t params = {
      .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
      .thread_mode = UCS_THREAD_MODE_SERIALIZED,
  };
  status = ucp_worker_create(context, &params, &worker->handle);
  if (status != UCS_OK) return status;
  ucp_am_handler_param_t handler = {
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = AM_ID,
      .flags = UCP_AM_FLAG_WHOLE_MSG,
      .cb = on_message,
      .arg = worker,
  };
  status = ucp_worker_set_am_recv_handler(worker->handle, &handler);
  return status != UCS_OK ? status : ucp_worker_get_efd(worker->handle, &worker->fd);
}

void rd_close_worker(rd_worker *worker) {
  if (worker->handle != NULL) ucp_worker_destroy(worker->handle);
  if (worker->copied != 0) ucp_dt_destroy(worker->copied);
}

// This stops as soon as there is an event, so that whoever waits for it can go on.
unsigned rd_progress(rd_worker *worker) {
  unsigned calls = 0;
  while (calls < PROGRESS_CALLS && ucp_worker_progress(worker->handle) != 0) {
    calls++;
    if (__atomic_load_n(&worker->events, __ATOMIC_RELAXED) != NULL) break;
  }
  return calls;
}

static void on_error(void *arg, ucp_ep_h handle, ucs_status_t status) {
  rd_endpoint *endpoint = arg;
  rd_event *event = new_event(endpoint->worker, RD_ENDPOINT_FAILED, endpoint->id, NULL, 0);
  event->status = status;
  queue(event);
}

ucs_status_t rd_connect(rd_endpoint *endpoint, const void *address) {
  ucp_ep_params_t params = {
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = address,
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {.cb = on_error, .arg = endpoint},
  };
  return ucp_ep_create(endpoint->worker->handle, &params, &endpoint->handle);
}

void rd_disconnect(rd_endpoint *endpoint) {
  ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  ucs_status_ptr_t request = ucp_ep_close_nbx(endpoint->handle, &param);
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
}

// A message on its way out lies in the event that will report its failure.
static void end_send(rd_event *event, ucs_status_t status) {
  if (status == UCS_OK) {
    free(event);
    return;
  }
  event->status = status;
  queue(event);
}

static void on_sent(void *request, ucs_status_t status, void *event) {
  end_send(event, status);
  ucp_request_free(request);
}

bool rd_send(rd_endpoint *endpoint, const uint8_t *header, const void *body, size_t length) {
  rd_event *event = new_event(endpoint->worker, RD_ENDPOINT_FAILED, endpoint->id, body, length);
  memcpy(event->header, header, RD_HEADER_SIZE);
  ucp_request_param_t param = {
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
      .cb.send = on_sent,
      .user_data = event,
      .flags = UCP_AM_SEND_FLAG_EAGER,
  };
  const void *buffer = body_of(event);
  if (length >= COPIED_FROM) {
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype = endpoint->worker->copied;
    buffer = event;
  }
  ucs_status_ptr_t request = ucp_am_send_nbx(endpoint->handle, AM_ID, event->header, RD_HEADER_SIZE, buffer, length, &param);
  if (UCS_PTR_IS_PTR(request)) return true;
  end_send(event, UCS_PTR_STATUS(request));
  return false;
}

static void end_read(rd_event *batch, ucs_status_t status) {
  if (batch->status == UCS_OK) batch->status = status;
  if (__atomic_sub_fetch(&batch->pending, 1, __ATOMIC_ACQ_REL) == 0) queue(batch);
}

static void on_read(void *request, ucs_status_t status, void *batch) {
  end_read(batch, status);
  ucp_request_free(request);
}

static void start_read(rd_endpoint *endpoint, rd_event *batch, const rd_op *op) {
  ucp_request_param_t param = {
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
      .cb.send = on_read,
      .user_data = batch,
      .memh = op->memh,
      .memory_type = op->memory,
  };
  __atomic_add_fetch(&batch->pending, 1, __ATOMIC_RELAXED);
  ucs_status_ptr_t request = ucp_get_nbx(endpoint->handle, (void *)op->local, op->length, op->remote, op->rkey, &param);
  if (!UCS_PTR_IS_PTR(request)) end_read(batch, UCS_PTR_STATUS(request));
}

void rd_read(rd_endpoint *endpoint, uint64_t id, const rd_op *ops, size_t count) {
  rd_event *batch = new_event(endpoint->worker, RD_BATCH_ENDED, id, NULL, 0);
  // This call counts as an operation too, so that the batch cannot end before all its reads have started.
  batch->pending = 1;
  for (size_t i = 0; i < count && batch->status == UCS_OK; i++) start_read(endpoint, batch, &ops[i]);
  end_read(batch, UCS_OK);
}
