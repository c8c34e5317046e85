//go:build ucx

#include "copier.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <ucs/async/async_fwd.h>
#include <unistd.h>

#define MAX_ADDRESS 256

// CUDA works only on a thread that has a current context, and the threads that run goroutines have none. On such a
// thread UCX pins nothing and still reports success, and before 1.19 it cannot copy either. UCX has no call that sets a
// context, so these functions are taken from the driver that it has loaded. Each returns 0 on success.
static struct {
  bool found;
  int (*count_devices)(int *count);
  int (*get_device)(int *device, int ordinal);
  int (*get_primary_state)(int device, unsigned *flags, int *active);
  int (*retain_primary)(void **context, int device);
  int (*release_primary)(int device);
  int (*get_current)(void **context);
  int (*push)(void *context);
  int (*pop)(void **context);
} cuda;

enum { NO_DEVICE = -1 };

static void look_up_cuda(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == NULL) return;
  cuda.count_devices = dlsym(driver, "cuDeviceGetCount");
  cuda.get_device = dlsym(driver, "cuDeviceGet");
  cuda.get_primary_state = dlsym(driver, "cuDevicePrimaryCtxGetState");
  cuda.retain_primary = dlsym(driver, "cuDevicePrimaryCtxRetain");
  cuda.release_primary = dlsym(driver, "cuDevicePrimaryCtxRelease_v2");
  cuda.get_current = dlsym(driver, "cuCtxGetCurrent");
  cuda.push = dlsym(driver, "cuCtxPushCurrent_v2");
  cuda.pop = dlsym(driver, "cuCtxPopCurrent_v2");
  cuda.found = cuda.count_devices && cuda.get_device && cuda.get_primary_state && cuda.retain_primary &&
               cuda.release_primary && cuda.get_current && cuda.push && cuda.pop;
}

// Reports whether the functions in `cuda` may be called. UCX must have loaded the driver before the first call.
static bool have_cuda(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, look_up_cuda);
  return cuda.found;
}

// Retains a device's primary context, and makes it current on this thread.
static bool enter_context(int device) {
  void *context;
  if (cuda.retain_primary(&context, device) != 0) return false;
  if (cuda.push(context) == 0) return true;
  cuda.release_primary(device);
  return false;
}

// Gives the thread back the context that it had before enter_context. The caller still has to release the device.
static void pop_context(void) {
  void *context;
  cuda.pop(&context);
}

// Returns the first device whose primary context is active, or NO_DEVICE.
static int find_active_device(void) {
  int count;
  if (!have_cuda() || cuda.count_devices(&count) != 0) return NO_DEVICE;
  for (int ordinal = 0; ordinal < count; ordinal++) {
    int device, active;
    unsigned flags;
    if (cuda.get_device(&device, ordinal) != 0) continue;
    if (cuda.get_primary_state(device, &flags, &active) != 0) continue;
    if (active) return device;
  }
  return NO_DEVICE;
}

// Enters the first primary context that is active, and returns its device, or NO_DEVICE. It never starts a context,
// since that would take memory on a device that the program may not use.
static int enter_active_context(void) {
  int device = find_active_device();
  return device != NO_DEVICE && enter_context(device) ? device : NO_DEVICE;
}

bool rd_has_active_context(void) { return find_active_device() != NO_DEVICE; }

static bool thread_has_context(void) {
  void *context = NULL;
  if (have_cuda()) cuda.get_current(&context);
  return context != NULL;
}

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
  *copier = (rd_copier){.is_cuda = strcmp(transport, "cuda_copy") == 0};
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
  int entered = NO_DEVICE;
  if (copier->is_cuda && !thread_has_context()) entered = enter_active_context();
#if UCT_API < UCT_VERSION(1, 19)
  // Without a context, these versions copy nothing and may still report success.
  if (copier->is_cuda && have_cuda() && !thread_has_context()) return UCS_ERR_NO_DEVICE;
#endif
  ucs_status_t status = to_device ? uct_ep_put_short(copier->ep, (void *)host, length, on_device, UCT_INVALID_RKEY)
                                  : uct_ep_get_short(copier->ep, (void *)host, length, on_device, UCT_INVALID_RKEY);
  if (entered != NO_DEVICE) {
    pop_context();
    cuda.release_primary(entered);
  }
  return status;
}

ucs_status_t rd_identify(uct_md_h md, uintptr_t address, size_t length, uint64_t fields, uct_md_mem_attr_t *attributes) {
  attributes->field_mask = fields;
  return uct_md_mem_query(md, (void *)address, length, attributes);
}

// The only way to learn whether memory can be exported is to export it once.
bool rd_can_export(uct_md_h md, uintptr_t address, size_t length) {
#if UCT_API >= UCT_VERSION(1, 14)
  uct_md_mem_attr_t attributes = {.dmabuf_fd = -1};
  ucs_status_t status = rd_identify(md, address, length, UCT_MD_MEM_ATTR_FIELD_DMABUF_FD, &attributes);
  if (status != UCS_OK || attributes.dmabuf_fd < 0) return false;
  close(attributes.dmabuf_fd);
  return true;
#else
  return false;
#endif
}

// UCX pins with CUDA's "portable" flag, so a pin that is made in one device's context serves every device.
ucs_status_t rd_pin(uct_md_h md, uintptr_t address, size_t length, rd_pinned *pinned) {
  pinned->device = enter_active_context();
  if (pinned->device == NO_DEVICE) return UCS_ERR_NO_DEVICE;
  unsigned flags = UCT_MD_MEM_ACCESS_ALL | UCT_MD_MEM_FLAG_HIDE_ERRORS;
  ucs_status_t status = uct_md_mem_reg(md, (void *)address, length, flags, &pinned->handle);
  pop_context();
  if (status != UCS_OK) cuda.release_primary(pinned->device);
  return status;
}

void rd_unpin(uct_md_h md, rd_pinned pinned) {
  bool entered = enter_context(pinned.device);
  (void)uct_md_mem_dereg(md, pinned.handle);
  if (entered) {
    pop_context();
    cuda.release_primary(pinned.device);
  }
  // This gives up the reference that rd_pin kept.
  cuda.release_primary(pinned.device);
}
