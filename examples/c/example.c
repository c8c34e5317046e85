// Stores a value, replaces it on a condition, and reads part of it in the background.
//
//   cc example.c $(pkg-config --cflags --libs rdram) && ./a.out HOST:PORT

#include <errno.h>
#include <poll.h>
#include <rdram.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(rdram_status status) {
  if (status != RDRAM_OK) {
    fprintf(stderr, "%s\n", rdram_last_error());
    exit(1);
  }
}

int main(int argc, char **argv) {
  rdram_handle client;
  check(rdram_connect(argc > 1 ? argv[1] : "127.0.0.1:7400", NULL, 10000, &client));
  check(rdram_put(client, "greeting", "hello", 5));

  const rdram_bytes key = {"greeting", 8};
  rdram_op stat = {.verb = RDRAM_STAT, .key = key};
  check(rdram_run(client, &stat, 1, RDRAM_NO_TIMEOUT));

  // Registered memory, which RDMA uses in place.
  void *memory;
  rdram_handle buffer;
  check(rdram_alloc(client, 1 << 20, &memory, &buffer));
  strcpy(memory, "hello, remote memory");
  rdram_op put = {.verb = RDRAM_PUT, .key = key, .data = memory, .size = strlen(memory),
                  .flags = RDRAM_IF_MATCH, .if_match = stat.result.generation};
  check(rdram_run(client, &put, 1, RDRAM_NO_TIMEOUT));
  printf("the same put again: %s\n", rdram_status_text(rdram_run(client, &put, 1, RDRAM_NO_TIMEOUT)));

  rdram_handle queue;
  struct pollfd ready = {.events = POLLIN};
  check(rdram_queue_open(&queue, &ready.fd));
  char text[100];
  rdram_op get = {.verb = RDRAM_GET, .key = key, .data = text, .size = sizeof text,
                  .flags = RDRAM_RANGE | RDRAM_CLAMP, .offset = 7, .length = sizeof text};
  check(rdram_submit(queue, client, &get, 1, 10000, /*tag=*/1));
  while (poll(&ready, 1, -1) < 0 && errno == EINTR) continue;
  rdram_completion done;
  size_t count;
  check(rdram_collect(queue, &done, 1, &count));
  if (count != 1 || done.status != RDRAM_OK) {
    fprintf(stderr, "%s\n", count == 1 ? done.message : "poll failed");
    return 1;
  }
  printf("from byte 7: %.*s\n", (int)get.result.count, text);

  check(rdram_delete(client, "greeting"));
  check(rdram_release(queue));
  check(rdram_release(buffer));
  check(rdram_release(client));
  return 0;
}
