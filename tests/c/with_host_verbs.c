// Checks that librdram and the host's libibverbs both use RDMA in a program that links both. tests/installed_rdma.sh runs it.
//
//   with_host_verbs ADDRESS devices=LIST

#include <rdram.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// These are declared here so that the test needs no headers of rdma-core.
void **ibv_get_device_list(int *count);
void *ibv_open_device(void *device);

static void require(int condition, const char *failure) {
  if (condition) return;
  fprintf(stderr, "with_host_verbs: %s\n", failure);
  exit(1);
}

static void check(rdram_status status) { require(status == RDRAM_OK, rdram_last_error()); }

static void use_host_verbs(void) {
  int count = 0;
  void **devices = ibv_get_device_list(&count);
  require(count > 0, "the host's libibverbs finds no device");
  void *context = ibv_open_device(devices[0]);
  require(context != NULL, "the host's libibverbs cannot open its device");
}

static void use_rdram(const char *address, const char *devices) {
  const char *options[] = {"transport=ucx", devices, NULL};
  rdram_handle client;
  check(rdram_connect(address, options, RDRAM_NO_TIMEOUT, &client));

  static char written[1 << 18], fetched[sizeof written];
  memset(written, 'v', sizeof written);
  check(rdram_put(client, "c", written, sizeof written));
  check(rdram_get(client, "c", fetched, sizeof fetched, NULL));
  require(memcmp(written, fetched, sizeof written) == 0, "the value has changed");

  char path[256];
  check(rdram_path(client, path, sizeof path));
  require(strstr(path, "one-sided, rc_verbs") != NULL, path);
}

int main(int argc, char **argv) {
  require(argc == 3, "give an address and a list of devices");
  use_host_verbs();
  use_rdram(argv[1], argv[2]);
  use_host_verbs();
  puts("a C program uses RDMA beside the host's libibverbs");
  return 0;
}
