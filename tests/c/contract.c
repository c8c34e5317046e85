// Holds librdram to what rdram.h says.
//
//   contract ADDRESS TRANSPORT DEVICES
//
// It prints what the test must do to the node, and then waits for a line.

#include <errno.h>
#include <poll.h>
#include <rdram.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition)                                                          \
  do {                                                                            \
    if (!(condition)) {                                                           \
      fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, rdram_last_error()); \
      exit(1);                                                                    \
    }                                                                             \
  } while (0)
#define OK(call) CHECK((call) == RDRAM_OK)
#define TEXT(literal) {literal, sizeof literal - 1}
// Runs one op, which stays in `last`.
#define RUN(...) (last = (rdram_op){__VA_ARGS__}, rdram_run(client, &last, 1, RDRAM_NO_TIMEOUT))

// Programs built against a release depend on these.
_Static_assert(sizeof(rdram_op) == 272 && offsetof(rdram_op, result) == 184, "rdram_op has changed");
_Static_assert(sizeof(rdram_part) == 32 && sizeof(rdram_query) == 72 && sizeof(rdram_entry) == 80 &&
                   sizeof(rdram_page) == 32 && sizeof(rdram_completion) == 528 &&
                   sizeof(rdram_version) == 1592, "a struct has changed");

enum { LARGE = 3 << 20 };
static rdram_handle client;
static rdram_op last;
static char text[64];

static int got(const char *want) { return last.result.count == strlen(want) && memcmp(text, want, strlen(want)) == 0; }

static void ranges_and_conditions(void) {
  OK(RUN(RDRAM_PUT, RDRAM_IF_ABSENT, TEXT("k\0k"), "0123456789", 10, .meta = "shape", .meta_size = 5));
  rdram_generation first = last.result.generation;
  char meta[3];
  OK(RUN(RDRAM_GET, RDRAM_IF_MATCH, TEXT("k\0k"), text, sizeof text, .if_match = first, .meta = meta, .meta_size = 3));
  CHECK(got("0123456789") && last.result.meta_size == 5 && memcmp(meta, "sha", 3) == 0);
  CHECK(RUN(RDRAM_GET, 0, TEXT("k\0k"), NULL, 0) == RDRAM_SHORT_BUFFER && last.result.value_size == 10);
  CHECK(RUN(RDRAM_GET, RDRAM_RANGE, TEXT("k\0k"), text, sizeof text, .offset = 8, .length = 3) == RDRAM_OUT_OF_RANGE);
  OK(RUN(RDRAM_GET, RDRAM_RANGE | RDRAM_CLAMP, TEXT("k\0k"), text, sizeof text, .offset = 8, .length = 3));
  CHECK(got("89"));
  CHECK(RUN(RDRAM_GET, RDRAM_SUFFIX, TEXT("k\0k"), text, sizeof text, .length = 3) == RDRAM_OK && got("789"));
  CHECK(RUN(RDRAM_GET, RDRAM_FROM, TEXT("k\0k"), text, sizeof text, .offset = 6) == RDRAM_OK && got("6789"));
  CHECK(RUN(RDRAM_STAT, RDRAM_IF_NONE_MATCH, TEXT("k\0k"), .if_none_match = first) == RDRAM_CONFLICT);
  CHECK(memcmp(&last.result.generation, &first, sizeof first) == 0);
  CHECK(RUN(RDRAM_PUT, RDRAM_IF_ABSENT, TEXT("k\0k")) == RDRAM_CONFLICT);
  CHECK(RUN(RDRAM_DELETE, RDRAM_IF_MATCH, TEXT("k\0k")) == RDRAM_CONFLICT);
  OK(RUN(RDRAM_DELETE, RDRAM_IF_MATCH, TEXT("k\0k"), .if_match = first));
  CHECK(RUN(RDRAM_STAT, 0, TEXT("k\0k")) == RDRAM_NOT_FOUND);
}

static void registered_and_vectored(void) {
  void *memory;
  char *own = malloc(LARGE);
  rdram_handle allocated, registered;
  OK(rdram_alloc(client, LARGE, &memory, &allocated));
  OK(rdram_register(client, own, LARGE, &registered));
  char *source = memory;
  for (int i = 0; i < LARGE; i++) source[i] = (char)(i % 251);
  rdram_part out[] = {{source + 1000, LARGE - 1000}, {NULL, 0}, {source, 1000}};
  OK(RUN(RDRAM_PUT, 0, TEXT("large"), .parts = out, .part_count = 3));
  rdram_part in[] = {{own, 1000, LARGE - 1000}, {own + 1000, LARGE - 1000, 0}, {text, 9, LARGE - 2}};
  CHECK(RUN(RDRAM_GET, 0, TEXT("large"), .parts = in, .part_count = 3) == RDRAM_OUT_OF_RANGE);
  OK(RUN(RDRAM_GET, RDRAM_CLAMP, TEXT("large"), .parts = in, .part_count = 3));
  CHECK(memcmp(own, source, LARGE) == 0 && in[2].count == 2 && last.result.count == LARGE + 2);

  OK(RUN(RDRAM_VIEW, RDRAM_SUFFIX, TEXT("large"), .length = 1000));
  OK(rdram_delete(client, "large"));
  CHECK(last.result.count == 1000 && memcmp(last.result.data, source, 1000) == 0);
  OK(rdram_release(last.result.handle));
  OK(rdram_release(allocated));
  OK(rdram_release(registered));
  free(own);
}

static void batches_and_listing(void) {
  enum { KEYS = 1500 };
  static char keys[KEYS][8];
  static int values[KEYS], copies[KEYS];
  static rdram_op ops[2 * KEYS];
  for (int i = 0; i < KEYS; i++) {
    values[i] = snprintf(keys[i], sizeof keys[i], "d/%04d", i) + i;
    ops[i] = (rdram_op){RDRAM_PUT, 0, {keys[i], 6}, &values[i], sizeof(int), .meta = "m", .meta_size = 1};
    ops[KEYS + i] = (rdram_op){RDRAM_GET, 0, {keys[i], 6}, &copies[i], sizeof(int)};
  }
  ops[7].verb = 99;
  CHECK(rdram_run(client, ops, 2 * KEYS, RDRAM_NO_TIMEOUT) == RDRAM_INVALID && ops[KEYS + 7].result.status == RDRAM_NOT_FOUND);
  for (int i = 0; i < KEYS; i++) CHECK(i == 7 || (ops[KEYS + i].result.status == RDRAM_OK && copies[i] == values[i]));

  rdram_query query = {.prefix = TEXT("d/"), .limit = 400};
  rdram_handle previous = 0;
  int listed = 0;
  do {
    OK(RUN(RDRAM_LIST, .query = &query));
    OK(rdram_release(previous));
    const rdram_page *page = last.result.data;
    for (size_t i = 0; i < page->count; i++, listed++) {
      const rdram_entry *e = &page->entries[i];
      CHECK(e->key.size == 6 && memcmp(e->key.data, keys[listed + (listed >= 7)], 6) == 0);
      CHECK(e->value_size == sizeof(int) && e->meta.size == 1 && *(const char *)e->meta.data == 'm' && !e->is_prefix);
    }
    previous = last.result.handle, query.start = page->next;
  } while (query.start.size > 0);
  CHECK(listed == KEYS - 1 && rdram_release(previous) == RDRAM_OK);

  CHECK(RUN(RDRAM_DELETE_RANGE, .query = &(rdram_query){.prefix = TEXT("x")}) == RDRAM_INVALID);
  OK(RUN(RDRAM_LIST, .query = &(rdram_query){.delimiter = TEXT("/")}));
  const rdram_page *folders = last.result.data;
  CHECK(folders->count == 1 && folders->entries[0].is_prefix && rdram_release(last.result.handle) == RDRAM_OK);
  OK(RUN(RDRAM_DELETE_RANGE, .query = &(rdram_query){.start = TEXT("d/0001")}));
  CHECK(RUN(RDRAM_STAT, 0, TEXT("d/0000")) == RDRAM_OK && RUN(RDRAM_STAT, 0, TEXT("d/0001")) == RDRAM_NOT_FOUND);
}

static void streams_and_reservations(void) {
  OK(RUN(RDRAM_OPEN_WRITER, 0, TEXT("s")));
  rdram_handle writer = last.result.handle;
  OK(RUN(RDRAM_APPEND, .handle = writer, .data = "abc", .size = 3));
  OK(RUN(RDRAM_APPEND, .handle = writer, .data = "def", .size = 3));
  OK(RUN(RDRAM_COMMIT, .handle = writer));
  CHECK(RUN(RDRAM_COMMIT, .handle = writer) == RDRAM_CLOSED && rdram_release(writer) == RDRAM_OK);

  // A value with a piece missing is never stored.
  OK(RUN(RDRAM_OPEN_WRITER, 0, TEXT("s")));
  writer = last.result.handle;
  CHECK(RUN(RDRAM_APPEND, .handle = writer, .data = NULL, .size = 3) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_COMMIT, .handle = writer) == RDRAM_CANCELLED && rdram_release(writer) == RDRAM_OK);

  OK(RUN(RDRAM_OPEN_READER, RDRAM_FROM, TEXT("s"), .offset = 1));
  rdram_handle reader = last.result.handle;
  CHECK(last.result.count == 5);

  OK(RUN(RDRAM_RESERVE, 0, TEXT("s"), .length = 4));
  rdram_handle room = last.result.handle;
  CHECK(RUN(RDRAM_MAP, .handle = room) == RDRAM_OK && last.result.count == 4);
  memcpy(last.result.data, "wx", 2);
  OK(RUN(RDRAM_FILL, .handle = room, .data = "yz", .size = 2, .offset = 2));
  CHECK(RUN(RDRAM_COMMIT, .handle = room) == RDRAM_OK && rdram_release(room) == RDRAM_OK);

  OK(RUN(RDRAM_RESERVE, 0, TEXT("s"), .length = 4));
  room = last.result.handle;
  CHECK(RUN(RDRAM_FILL, .handle = room, .data = "yz", .size = 2, .offset = 3) == RDRAM_OUT_OF_RANGE);
  CHECK(RUN(RDRAM_COMMIT, .handle = room) == RDRAM_CANCELLED && rdram_release(room) == RDRAM_OK);
  CHECK(RUN(RDRAM_RESERVE, 0, TEXT("s"), text, 4) == RDRAM_INVALID && strstr(rdram_last_error(), "data"));

  CHECK(RUN(RDRAM_GET, 0, TEXT("s"), text, sizeof text) == RDRAM_OK && got("wxyz"));
  CHECK(RUN(RDRAM_READ, .handle = reader, .data = text, .size = sizeof text, .offset = 2) == RDRAM_OK && got("def"));
  CHECK(RUN(RDRAM_COMMIT, .handle = reader) == RDRAM_INVALID && rdram_release(reader) == RDRAM_OK);
  CHECK(RUN(RDRAM_READ, .handle = reader) == RDRAM_CLOSED && rdram_release(reader) == RDRAM_CLOSED);
}

static void wrong_arguments(const char *address) {
  rdram_handle none = 1;
  CHECK(rdram_connect(NULL, NULL, 0, &none) == RDRAM_INVALID && none == 0);
  CHECK(rdram_connect("no such address!", NULL, 0, &none) == RDRAM_INVALID);
  CHECK(rdram_connect(address, (const char *[]){"speed=9", NULL}, 0, &none) == RDRAM_INVALID && strstr(rdram_last_error(), "speed"));
  CHECK(rdram_run(client, NULL, 1, 0) == RDRAM_INVALID && rdram_run(client, &last, SIZE_MAX, 0) == RDRAM_INVALID);
  CHECK(rdram_run(UINT64_MAX, &last, 1, 0) == RDRAM_INVALID && last.result.status == RDRAM_INVALID);
  CHECK(rdram_put(client, NULL, "", 0) == RDRAM_INVALID && rdram_put(client, "k", NULL, 1) == RDRAM_INVALID);
  CHECK(rdram_put(client, "k", text, SIZE_MAX) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_PUT, 0, {text, SIZE_MAX}) == RDRAM_TOO_LARGE);
  CHECK(RUN(RDRAM_PUT, 0, TEXT("k"), .if_match = {{1}}) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_PUT, RDRAM_IF_NONE_MATCH, TEXT("k")) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_PUT, 0, TEXT("k"), .offset = 1) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_PUT, 0, TEXT("k"), .reserved = {1}) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_DELETE_RANGE) == RDRAM_INVALID && rdram_cancel(client, 0) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_RESERVE, 0, TEXT("k"), .length = INT64_MAX) == RDRAM_TOO_LARGE && last.result.handle == 0);
  void *memory;
  CHECK(rdram_alloc(client, SIZE_MAX, &memory, &none) == RDRAM_TOO_LARGE);
  CHECK(rdram_get(client, "k", text, sizeof text, NULL) == RDRAM_NOT_FOUND);
  CHECK(strcmp(rdram_status_text(-1), "unknown status") == 0);
}

static rdram_completion await(rdram_handle queue, int fd) {
  struct pollfd ready = {fd, POLLIN};
  while (poll(&ready, 1, 120000) < 0) CHECK(errno == EINTR);
  rdram_completion done;
  size_t count;
  CHECK(rdram_collect(queue, &done, 1, &count) == RDRAM_OK && count == 1);
  return done;
}

static void step(const char *what) {
  puts(what);
  fflush(stdout);
  CHECK(getchar() == '\n');
}

static void cancel_on_a_frozen_node(void) {
  rdram_handle queue;
  int fd;
  OK(rdram_queue_open(&queue, &fd));
  step("freeze");
  rdram_op lists[3];
  const rdram_query all = {0};
  for (int tag = 0; tag < 3; tag++) {
    lists[tag] = (rdram_op){RDRAM_LIST, .query = &all};
    OK(rdram_submit(queue, client, &lists[tag], 1, tag == 0 ? 50 : RDRAM_NO_TIMEOUT, tag));
  }
  CHECK(rdram_submit(queue, client, NULL, 0, 0, 1) == RDRAM_INVALID);
  rdram_completion done = await(queue, fd);
  CHECK(done.tag == 0 && done.status == RDRAM_TIMED_OUT && poll(&(struct pollfd){fd, POLLIN}, 1, 0) <= 0);
  OK(rdram_cancel(queue, 1));
  done = await(queue, fd);
  CHECK(done.tag == 1 && done.status == RDRAM_CANCELLED && strstr(done.message, "cancel"));
  CHECK(rdram_release(queue) == RDRAM_OK && lists[2].result.status == RDRAM_CANCELLED);
  rdram_op put = {RDRAM_PUT, 0, TEXT("late")};
  CHECK(rdram_run(client, &put, 1, 500) == RDRAM_OUTCOME_UNKNOWN);
  step("resume");
}

static void expiry_pins_and_holds(void) {
  OK(RUN(RDRAM_PUT, RDRAM_PIN | RDRAM_LASTING, TEXT("life"), "v", 1, .ttl_ms = 600000));
  OK(RUN(RDRAM_STAT, RDRAM_LASTING, TEXT("life"), .hold_ms = 1000));
  int64_t expires = last.result.expires_ms;
  CHECK(last.result.pinned && expires / 1000 > time(NULL) + 300 && expires / 1000 < time(NULL) + 602);
  OK(RUN(RDRAM_LIST, .query = &(rdram_query){.prefix = TEXT("life")}));
  const rdram_page *page = last.result.data;
  CHECK(page->count == 1 && page->entries[0].pinned && page->entries[0].expires_ms == expires);
  OK(rdram_release(last.result.handle));
  OK(RUN(RDRAM_PUT, 0, TEXT("life"), .ttl_ms = RDRAM_FOREVER));
  OK(RUN(RDRAM_STAT, 0, TEXT("life")));
  CHECK(!last.result.pinned && last.result.expires_ms == 0);
  CHECK(RUN(RDRAM_PUT, 0, TEXT("life"), .ttl_ms = INT64_MIN) == RDRAM_OUT_OF_RANGE);
  CHECK(RUN(RDRAM_STAT, 0, TEXT("life"), .hold_ms = RDRAM_MAX_HOLD_MS + 1) == RDRAM_OUT_OF_RANGE);
  CHECK(RUN(RDRAM_STAT, 0, TEXT("life"), .ttl_ms = 1) == RDRAM_INVALID && RUN(RDRAM_DELETE, RDRAM_PIN, TEXT("life")) == RDRAM_INVALID);
  OK(RUN(RDRAM_DELETE, 0, TEXT("life")));
  OK(RUN(RDRAM_FLUSH));
}

static void waits(void) {
  rdram_handle queue;
  int fd;
  rdram_op wait = {RDRAM_WAIT, 0, TEXT("awaited")};
  CHECK(rdram_run(client, &wait, 1, 20) == RDRAM_TIMED_OUT);
  OK(rdram_queue_open(&queue, &fd));
  OK(rdram_submit(queue, client, &wait, 1, RDRAM_NO_TIMEOUT, 0));
  OK(rdram_put(client, "awaited", "now", 3));
  CHECK(await(queue, fd).status == RDRAM_OK && wait.result.value_size == 3);
  wait = (rdram_op){RDRAM_WAIT, RDRAM_IF_NONE_MATCH, TEXT("awaited"), .if_none_match = wait.result.generation};
  OK(rdram_submit(queue, client, &wait, 1, RDRAM_NO_TIMEOUT, 0));
  OK(rdram_delete(client, "awaited"));
  CHECK(await(queue, fd).status == RDRAM_NOT_FOUND);
  OK(rdram_release(queue));
  CHECK(RUN(RDRAM_WAIT, .memory = RDRAM_MEMORY_HOST) == RDRAM_INVALID && RUN(RDRAM_GET, .memory = 9) == RDRAM_INVALID);
}

// As an accelerator's memory is, if UCX has no driver for it.
static void unknown_memory_is_refused(void) {
  void *unknown = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  OK(rdram_put(client, "known", "v", 1));
  CHECK(rdram_put(client, "known", unknown, LARGE) == RDRAM_INVALID && strstr(rdram_last_error(), "cannot read address"));
  CHECK(rdram_get(client, "known", unknown, 1, NULL) == RDRAM_INVALID);
  CHECK(munmap(unknown, LARGE) == 0);
}

static int count_sockets(void) {
  int count = 0;
  struct stat file;
  for (int fd = 3; fd < 1024; fd++) count += fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode);
  return count;
}

static void a_child_is_refused_but_keeps_its_views(void) {
  static char value[LARGE];
  memset(value, 'a', LARGE);
  OK(rdram_put(client, "viewed", value, LARGE));
  OK(RUN(RDRAM_VIEW, 0, TEXT("viewed")));
  rdram_result view = last.result;
  int changed[2];
  CHECK(pipe(changed) == 0 && count_sockets() > 0);
  pid_t child = fork();
  if (child == 0) {
    CHECK(read(changed[0], text, 1) == 1 && memcmp(view.data, value, LARGE) == 0 && count_sockets() == 0);
    CHECK(RUN(RDRAM_STAT) == RDRAM_FORKED && last.result.status == RDRAM_FORKED && strstr(rdram_last_error(), "exec"));
    _exit(0);
  }
  OK(rdram_release(view.handle));
  OK(rdram_delete(client, "viewed"));
  memset(value, 'b', LARGE);
  OK(rdram_put(client, "viewed", value, LARGE));
  int status;
  CHECK(write(changed[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
}

// Runs one op on a snapshot or a transaction.
#define RUN_ON(handle, ...) (last = (rdram_op){__VA_ARGS__}, rdram_run(handle, &last, 1, RDRAM_NO_TIMEOUT))

static void versions(void) {
  static char value[1000] = "long";
  OK(RUN(RDRAM_BEGIN, 0, TEXT("name")));
  rdram_handle transaction = last.result.handle;
  rdram_generation id = last.result.generation;
  OK(rdram_put(transaction, "a", "first", 5));
  OK(RUN(RDRAM_BEGIN, RDRAM_IF_MATCH, TEXT("name"), .if_match = id));
  rdram_handle joined = last.result.handle;
  OK(rdram_put(joined, "b", value, sizeof value));
  OK(RUN_ON(joined, RDRAM_HAND_OVER));
  rdram_result changes = last.result;
  OK(RUN_ON(transaction, RDRAM_MERGE, .data = changes.data, .size = changes.count));
  CHECK(RUN(RDRAM_OPEN_VERSION, 0, TEXT("name")) == RDRAM_NOT_FOUND);
  OK(RUN_ON(transaction, RDRAM_COMMIT_VERSION, .data = "one two", .size = 7, .meta = "note", .meta_size = 4, .length = 1));
  CHECK(last.result.count == 1);
  CHECK(rdram_release(transaction) == RDRAM_OK && rdram_release(joined) == RDRAM_OK && rdram_release(changes.handle) == RDRAM_OK);

  OK(RUN(RDRAM_LIST_VERSIONS, 0, TEXT("name")));
  const rdram_version *first = last.result.data;
  CHECK(last.result.count == sizeof *first && first->number == 1 && first->keys == 2 && strcmp(first->tags, "one two") == 0);
  CHECK(first->meta_size == 4 && memcmp(first->meta, "note", 4) == 0 && memcmp(&first->transaction, &id, sizeof id) == 0);
  OK(rdram_release(last.result.handle));
  CHECK(RUN(RDRAM_WAIT_VERSION, 0, TEXT("name")) == RDRAM_OK && last.result.count == 1);

  // A batch goes on after a failed put, and must not commit without it.
  OK(RUN(RDRAM_BEGIN, 0, TEXT("name")));
  transaction = last.result.handle;
  rdram_op batch[] = {{RDRAM_PUT, RDRAM_PIN, TEXT("a")}, {RDRAM_COMMIT_VERSION}};
  CHECK(rdram_run(transaction, batch, 2, RDRAM_NO_TIMEOUT) == RDRAM_INVALID && batch[1].result.status == RDRAM_CANCELLED);
  OK(rdram_release(transaction));

  OK(RUN(RDRAM_OPEN_VERSION, 0, TEXT("name"), "two", 3));
  rdram_handle snapshot = last.result.handle;
  OK(rdram_delete(client, "name"));
  CHECK(RUN_ON(snapshot, RDRAM_GET, 0, TEXT("a"), text, sizeof text) == RDRAM_OK && got("first"));
  CHECK(RUN_ON(snapshot, RDRAM_GET, RDRAM_RANGE, TEXT("b"), text, sizeof text, .length = 4) == RDRAM_OK && got("long"));
  CHECK(rdram_put(snapshot, "a", "", 0) == RDRAM_DENIED && RUN_ON(snapshot, RDRAM_FLUSH) == RDRAM_INVALID);
  CHECK(RUN(RDRAM_COMMIT_VERSION) == RDRAM_INVALID && RUN(RDRAM_ABORT, 0, TEXT("name")) == RDRAM_INVALID);
  OK(rdram_release(snapshot));
}

int main(int argc, char **argv) {
  CHECK(argc == 4);
  char transport[64], devices[64];
  snprintf(transport, sizeof transport, "transport=%s", argv[2]);
  snprintf(devices, sizeof devices, "devices=%s", argv[3]);
  OK(rdram_connect(argv[1], (const char *[]){transport, devices, NULL}, RDRAM_NO_TIMEOUT, &client));
  CHECK(rdram_path(client, text, strlen(argv[2]) + 1) == RDRAM_OK && strcmp(text, argv[2]) == 0);
  ranges_and_conditions();
  registered_and_vectored();
  batches_and_listing();
  streams_and_reservations();
  expiry_pins_and_holds();
  waits();
  versions();
  wrong_arguments(argv[1]);
  cancel_on_a_frozen_node();
  unknown_memory_is_refused();
  a_child_is_refused_but_keeps_its_views();
  step("check that nothing is held");
  CHECK(rdram_release(client) == RDRAM_OK && rdram_delete(client, "k") == RDRAM_CLOSED);
  return 0;
}
