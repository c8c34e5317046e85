// A pretend CUDA driver with two devices, for UCX's own CUDA transport to load. Any access of the host to their
// memory faults: its pages have no rights, and its bytes are kept elsewhere.
//
// Like the real driver it wants a context on the calling thread, and a copy has happened only once it was waited for.
// It refuses to pin memory that is read-only or pinned already, and to copy a range that is only partly inside a pin.

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, NO_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500, FAILED = 719, NOT_SUPPORTED = 801 };
enum { ALREADY_PINNED = 712, NOT_PINNED = 713 };
enum { DEVICES = 2, MAX_ALLOCATIONS = 1 << 16, MAX_PINS = 1 << 13, MAX_DEPTH = 8 };

// Tests read and set these.
atomic_long pretend_queries, pretend_copies, pretend_copies_fail;
// The copies whose host memory was pinned and was not, the copies under way, and the most that were under way at once.
atomic_long pretend_pinned_copies, pretend_unpinned_copies, pretend_running_copies, pretend_most_running_copies;
// The attempts to pin, those that ran during a copy, the bytes that are pinned now, and the address of the latest pin.
atomic_long pretend_pins, pretend_pins_during_copies, pretend_pinned_bytes, pretend_latest_pin;
// If set, these refuse every pin, and make each copy and pin take that long.
atomic_long pretend_pins_fail, pretend_delay_microseconds;
// How often memory was unpinned during a copy, or after it had been unmapped. A real driver would not report these.
atomic_long pretend_unsafe_unpins;

// ---- Contexts. That of device n is the number n + 1. ----

static _Thread_local uintptr_t contexts[MAX_DEPTH + 1];
static _Thread_local int depth;
static atomic_int retained[DEVICES];

static int in_context(void) { return depth > 0 ? OK : INVALID_CONTEXT; }

int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(int *count) { return *count = DEVICES, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, ordinal < DEVICES ? OK : INVALID_VALUE; }
int cuDeviceGetName(char *name, int size, int device) { return strncpy(name, "pretend", size), OK; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = 80ul << 30, OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = retained[device] > 0, OK; }
int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) { return atomic_fetch_add(&retained[device], 1), *context = device + 1, OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { return atomic_fetch_sub(&retained[device], 1) > 0 ? OK : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(uintptr_t context) { return depth == MAX_DEPTH ? INVALID_VALUE : (contexts[++depth] = context, OK); }
int cuCtxGetCurrent(uintptr_t *context) { return *context = contexts[depth], OK; }
int cuCtxGetDevice(int *device) { return *device = contexts[depth] - 1, in_context(); }
int cuCtxGetId(uintptr_t context, unsigned long long *id) { return (*id = context ? context : contexts[depth]) ? OK : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { return in_context(); }
int cuGetErrorString(int error, const char **text) { return *text = "an error of the pretend driver", OK; }
int cuGetProcAddress_v2(void) { return NOT_FOUND; }

int cuCtxPopCurrent_v2(uintptr_t *context) {
  if (context != NULL) *context = contexts[depth];
  return depth == 0 ? INVALID_CONTEXT : (depth--, OK);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { PCI_BUS = 33 };
  return *value = attribute == PCI_BUS ? 0xe0 + device : 0, OK;
}

// ---- Memory ----

typedef struct {
  char *address, *bytes;
  size_t size;
  int device;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static allocation allocations[MAX_ALLOCATIONS];
static int count;

static allocation find(const char *address) {
  allocation found = {0};
  pthread_mutex_lock(&lock);
  for (int i = count - 1; i >= 0 && found.address == NULL; i--) {
    if ((uintptr_t)address - (uintptr_t)allocations[i].address < allocations[i].size) found = allocations[i];
  }
  pthread_mutex_unlock(&lock);
  return found;
}

int cuMemAlloc_v2(char **address, size_t size) {
  if (depth == 0) return INVALID_CONTEXT;
  *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return NO_MEMORY;
  pthread_mutex_lock(&lock);
  if (count == MAX_ALLOCATIONS) abort();
  allocations[count++] = (allocation){*address, calloc(1, size), size, contexts[depth] - 1};
  pthread_mutex_unlock(&lock);
  return OK;
}

int cuMemFree_v2(char *address) {
  pthread_mutex_lock(&lock);
  int i = 0;
  while (i < count && allocations[i].address != address) i++;
  allocation freed = i < count ? allocations[i] : (allocation){0};
  if (i < count) allocations[i] = allocations[--count];
  pthread_mutex_unlock(&lock);
  free(freed.bytes);
  return freed.address != NULL && munmap(address, freed.size) == 0 ? OK : INVALID_VALUE;
}

int cuMemGetAddressRange_v2(char **start, size_t *size, char *address) {
  allocation a = find(address);
  return *start = a.address, *size = a.size, a.address != NULL ? in_context() : NOT_FOUND;
}

// ---- Pinned host memory. `lock` guards the pins too. ----

typedef struct {
  char *address;
  size_t size;
  // The copies under way in this pin.
  int copies;
} pin;

static pin pins[MAX_PINS];
static int pin_count;

// Returns a pin that overlaps a range, or NULL. The caller holds the lock.
static pin *overlapping_pin(const char *address, size_t size) {
  for (pin *p = pins; p < pins + pin_count; p++) {
    if (address < p->address + p->size && p->address < address + size) return p;
  }
  return NULL;
}

static int is_pinned(const char *address) {
  pthread_mutex_lock(&lock);
  int pinned = overlapping_pin(address, 1) != NULL;
  pthread_mutex_unlock(&lock);
  return pinned;
}

// Reports whether every byte of a range is mapped and writable.
static int is_writable(const char *address, size_t size) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (maps == NULL) abort();
  uintptr_t checked = (uintptr_t)address, start, end;
  char rights[5];
  while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, rights) == 3) {
    if (start <= checked && checked < end && rights[1] == 'w') checked = end;
  }
  fclose(maps);
  return checked >= (uintptr_t)address + size;
}

static void delay(void) {
  long microseconds = pretend_delay_microseconds;
  if (microseconds > 0) usleep(microseconds);
}

int cuMemHostRegister_v2(char *address, size_t size, unsigned flags) {
  pretend_pins++;
  if (depth == 0) return INVALID_CONTEXT;
  if (pretend_pins_fail) return NO_MEMORY;
  if (!is_writable(address, size)) return INVALID_VALUE;
  int during_copy = pretend_running_copies > 0;
  delay();
  if (during_copy || pretend_running_copies > 0) pretend_pins_during_copies++;
  pthread_mutex_lock(&lock);
  if (pin_count == MAX_PINS) abort();
  int status = overlapping_pin(address, size) == NULL ? OK : ALREADY_PINNED;
  if (status == OK) {
    pins[pin_count++] = (pin){address, size, 0};
    pretend_pinned_bytes += size;
    pretend_latest_pin = (long)address;
  }
  pthread_mutex_unlock(&lock);
  return status;
}

int cuMemHostUnregister(char *address) {
  if (depth == 0) return INVALID_CONTEXT;
  int mapped = is_writable(address, 1);
  pthread_mutex_lock(&lock);
  pin *p = overlapping_pin(address, 1);
  int status = p != NULL && p->address == address ? OK : NOT_PINNED;
  if (status == OK) {
    if (!mapped || p->copies > 0) pretend_unsafe_unpins++;
    pretend_pinned_bytes -= p->size;
    *p = pins[--pin_count];
  }
  pthread_mutex_unlock(&lock);
  return status;
}

// ---- Attributes of pointers ----

int cuPointerGetAttribute(void *value, int attribute, char *address) {
  enum { CONTEXT = 1, MEMORY_TYPE = 2, ORDINAL = 9, ON_HOST = 1, ON_DEVICE = 2 };
  if (attribute == MEMORY_TYPE && is_pinned(address)) return *(int *)value = ON_HOST, OK;
  allocation a = find(address);
  if (attribute == CONTEXT) {
    *(uintptr_t *)value = a.address != NULL ? a.device + 1 : 0;
  } else {
    *(int *)value = a.address == NULL ? 0 : attribute == MEMORY_TYPE ? ON_DEVICE : attribute == ORDINAL ? a.device : 0;
  }
  return a.address != NULL ? OK : INVALID_VALUE;
}

int cuPointerGetAttributes(unsigned n, int *attributes, void **values, char *address) {
  pretend_queries++;
  for (unsigned i = 0; i < n; i++) cuPointerGetAttribute(values[i], attributes[i], address);
  return OK;
}

int cuPointerSetAttribute(void) { return OK; }

// ---- Copies. A stream puts off its latest one. ----

typedef struct {
  char *to, *from;
  size_t size;
  // The copy's host memory if that is pinned, and otherwise NULL.
  char *pinned;
} stream;

// Counts a copy that starts, and marks its pin as in use. It fails if the host memory is only partly inside a pin.
static int count_start(stream *s, char *host, size_t size) {
  pthread_mutex_lock(&lock);
  pin *p = overlapping_pin(host, size);
  if (p != NULL && (host < p->address || host + size > p->address + p->size)) {
    pthread_mutex_unlock(&lock);
    return INVALID_VALUE;
  }
  s->pinned = p != NULL ? host : NULL;
  if (p != NULL) {
    p->copies++;
    pretend_pinned_copies++;
  } else {
    pretend_unpinned_copies++;
  }
  long running = ++pretend_running_copies;
  if (running > pretend_most_running_copies) pretend_most_running_copies = running;
  pthread_mutex_unlock(&lock);
  return OK;
}

static void count_end(stream *s) {
  pthread_mutex_lock(&lock);
  pin *p = s->pinned != NULL ? overlapping_pin(s->pinned, 1) : NULL;
  if (p != NULL) p->copies--;
  pretend_running_copies--;
  pthread_mutex_unlock(&lock);
}

// Returns NULL for a range that runs past its allocation.
static char *bytes_at(char *address, size_t size) {
  allocation a = find(address);
  return a.address == NULL ? address : size <= a.size - (address - a.address) ? a.bytes + (address - a.address) : NULL;
}

int cuStreamCreate(stream **s, unsigned flags) { return *s = calloc(1, sizeof **s), in_context(); }
int cuStreamDestroy_v2(stream *s) { return free(s), OK; }

int cuStreamSynchronize(stream *s) {
  if (s->size == 0) return OK;
  delay();
  memmove(s->to, s->from, s->size);
  count_end(s);
  return s->size = 0, OK;
}

static int start_copy(stream *s, char *to, char *from, size_t size) {
  if (depth == 0) return INVALID_CONTEXT;
  cuStreamSynchronize(s);
  if ((s->to = bytes_at(to, size)) == NULL || (s->from = bytes_at(from, size)) == NULL) return INVALID_VALUE;
  if (size == 0) return OK;
  // bytes_at leaves the host's addresses as they are.
  int status = count_start(s, s->to == to ? to : from, size);
  if (status == OK) s->size = size;
  return status;
}

int cuMemcpyAsync(char *to, char *from, size_t size, stream *s) {
  pretend_copies++;
  return pretend_copies_fail ? FAILED : start_copy(s, to, from, size);
}

int cuMemcpy(char *to, char *from, size_t size) {
  stream s = {0};
  int status = start_copy(&s, to, from, size);
  return cuStreamSynchronize(&s), status;
}

int cuEventCreate(void **event, unsigned flags) { return *event = event, in_context(); }
int cuEventDestroy_v2(void) { return OK; }
int cuEventRecord(void *event, stream *s) { return cuStreamSynchronize(s); }
int cuEventQuery(void) { return OK; }
int cuStreamAddCallback(stream *s, void (*call)(stream *, int, void *), void *argument) { return call(s, OK, argument), OK; }

// ---- What UCX links, but can do without. ----

#define ABSENT(name) \
  int name(void) { return NOT_SUPPORTED; }
ABSENT(cuDeviceGetUuid_v2) ABSENT(cuIpcCloseMemHandle) ABSENT(cuIpcGetMemHandle) ABSENT(cuIpcOpenMemHandle_v2)
ABSENT(cuMemAddressFree) ABSENT(cuMemAddressReserve) ABSENT(cuMemAllocManaged) ABSENT(cuMemCreate)
ABSENT(cuMemExportToShareableHandle) ABSENT(cuMemGetAllocationGranularity) ABSENT(cuMemGetAllocationPropertiesFromHandle)
ABSENT(cuMemImportFromShareableHandle) ABSENT(cuMemMap) ABSENT(cuMemPoolDestroy) ABSENT(cuMemPoolExportPointer)
ABSENT(cuMemPoolExportToShareableHandle) ABSENT(cuMemPoolImportFromShareableHandle) ABSENT(cuMemPoolImportPointer)
ABSENT(cuMemPoolSetAccess) ABSENT(cuMemRangeGetAttribute) ABSENT(cuMemRelease) ABSENT(cuMemRetainAllocationHandle)
ABSENT(cuMemSetAccess) ABSENT(cuMemUnmap) ABSENT(cuMemcpyDtoDAsync_v2) ABSENT(cuMemcpyHtoD_v2)
