#include "store.h"

#include <algorithm>
#include <cstring>

namespace remotedram {
namespace {

// A read of unknown length first tries a buffer of this size. If that is too short, the result has the value's size.
constexpr size_t kFirstGuess = 4096;
// A range that is longer than this gets a buffer only after a first read has shown that the value is that long.
constexpr int64_t kMaxTrustedLength = 64 << 20;
// The buffer grows by at least half at each try, so only a value that keeps growing as fast could need more tries.
constexpr int kMaxTries = 64;

Status StatusOf(rdram_status code) { return {code, code == RDRAM_OK ? "" : rdram_last_error()}; }

rdram_bytes BytesOf(std::string_view text) { return {text.data(), text.size()}; }

std::string_view TextOf(rdram_bytes bytes) { return {static_cast<const char*>(bytes.data), bytes.size}; }

rdram_op NewOp(uint32_t verb, std::string_view key = {}) {
  rdram_op op{};
  op.verb = verb;
  op.key = BytesOf(key);
  return op;
}

std::string Encode(const rdram_generation& generation) {
  return '\0' + std::string(std::begin(generation.bytes), std::end(generation.bytes));
}

// Returns zeros, which match no value, unless encoded is the generation of a stored value.
rdram_generation Decode(std::string_view encoded) {
  rdram_generation generation{};
  if (encoded.size() == 1 + sizeof generation && encoded[0] == '\0') {
    std::memcpy(generation.bytes, &encoded[1], sizeof generation);
  }
  return generation;
}

// Sets the op's byte range from the form that ReadRequest has. Returns false if that is not a valid range.
bool SetRange(int64_t start, int64_t end, rdram_op* op) {
  if (end != -1) {
    if (start < 0 || start > end) return false;
    op->flags |= RDRAM_RANGE, op->offset = start, op->length = end - start;
  } else if (start < 0) {
    op->flags |= RDRAM_SUFFIX, op->length = -std::max(start, -INT64_MAX);
  } else {
    op->flags |= RDRAM_FROM, op->offset = start;
  }
  return true;
}

}  // namespace

Status Store::Open(const Options& options, std::unique_ptr<Store>* store) {
  const std::string transport = "transport=" + options.transport, devices = "devices=" + options.devices;
  const char* const settings[] = {transport.c_str(), devices.c_str(), nullptr};
  rdram_handle client;
  Status status = StatusOf(rdram_connect(options.address.c_str(), settings, options.timeout_ms, &client));
  if (status.ok()) store->reset(new Store(client, options));
  return status;
}

Store::Store(rdram_handle client, const Options& options)
    : client_(client), timeout_ms_(options.timeout_ms), allow_loss_(options.allow_loss), buffers_(std::make_shared<BufferPool>(client)) {}

Store::~Store() { rdram_release(client_); }

Status Store::Run(rdram_op* op) {
  if (!allow_loss_ && (op->verb == RDRAM_GET || op->verb == RDRAM_PUT)) op->flags |= RDRAM_LASTING;
  return StatusOf(rdram_run(client_, op, 1, timeout_ms_));
}

Status Store::Read(const ReadRequest& request, ReadResult* result) {
  rdram_op op = NewOp(RDRAM_GET, request.key);
  if (!SetRange(request.start, request.end, &op)) {
    return {RDRAM_INVALID, "[" + std::to_string(request.start) + ", " + std::to_string(request.end) + ") is not a byte range"};
  }
  op.flags |= RDRAM_IF_NONE_MATCH | (request.if_equal.empty() ? 0 : RDRAM_IF_MATCH);
  op.if_match = Decode(request.if_equal);
  op.if_none_match = Decode(request.if_not_equal);

  const bool open_ended = op.flags & RDRAM_FROM;
  op.size = open_ended || op.length > kMaxTrustedLength ? kFirstGuess : op.length;
  for (int tries = 0; tries < kMaxTries; tries++) {
    std::shared_ptr<char> buffer = buffers_->Take(op.size);
    if (!buffer) return {RDRAM_FULL, "no memory here for a read of " + std::to_string(op.size) + " bytes"};
    op.data = buffer.get();
    Status status = Run(&op);
    switch (status.code) {
      case RDRAM_OK:
        *result = {ReadResult::State::kValue, Encode(op.result.generation), std::move(buffer), op.result.count};
        return {};
      case RDRAM_CONFLICT:
        *result = {ReadResult::State::kConditionFailed, Encode(op.result.generation), nullptr, 0};
        return {};
      case RDRAM_NOT_FOUND:
        *result = {ReadResult::State::kMissing, std::string(kNoValue), nullptr, 0};
        return {};
      case RDRAM_SHORT_BUFFER:
        op.size = std::max<size_t>(open_ended ? op.result.value_size - op.offset : op.length, op.size + op.size / 2);
        break;
      default:
        return status;
    }
  }
  return {RDRAM_UNAVAILABLE, "the value kept growing while it was read"};
}

Status Store::Change(rdram_op op, std::string_view if_equal, std::string* generation) {
  if (!if_equal.empty()) op.flags = if_equal == kNoValue ? RDRAM_IF_ABSENT : RDRAM_IF_MATCH;
  op.if_match = Decode(if_equal);
  generation->clear();
  Status status = Run(&op);
  if (status.ok()) *generation = op.verb == RDRAM_PUT ? Encode(op.result.generation) : std::string(kNoValue);
  return status.code == RDRAM_CONFLICT ? Status{} : status;
}

Status Store::Write(std::string_view key, const std::vector<std::string_view>& parts, std::string_view if_equal,
                    std::string* generation) {
  std::vector<rdram_part> vectored;
  for (std::string_view part : parts) vectored.push_back({const_cast<char*>(part.data()), part.size(), 0, 0});
  rdram_op op = NewOp(RDRAM_PUT, key);
  op.parts = vectored.data();
  op.part_count = vectored.size();
  return Change(op, if_equal, generation);
}

Status Store::Delete(std::string_view key, std::string_view if_equal, std::string* generation) {
  return Change(NewOp(RDRAM_DELETE, key), if_equal, generation);
}

Status Store::DeleteRange(std::string_view start, std::string_view end) {
  const rdram_query query{{}, BytesOf(start), BytesOf(end), {}, 0};
  rdram_op op = NewOp(RDRAM_DELETE_RANGE);
  op.query = &query;
  return Run(&op);
}

Status Store::List(std::string_view start, std::string_view end,
                   const std::function<bool(std::string_view key, uint64_t size)>& visit) {
  std::string next(start);
  bool wanted = true;
  do {
    const rdram_query query{{}, BytesOf(next), BytesOf(end), {}, 0};
    rdram_op op = NewOp(RDRAM_LIST);
    op.query = &query;
    if (Status status = Run(&op); !status.ok()) return status;
    const auto* page = static_cast<const rdram_page*>(op.result.data);
    for (size_t i = 0; wanted && i < page->count; i++) wanted = visit(TextOf(page->entries[i].key), page->entries[i].value_size);
    next = TextOf(page->next);
    rdram_release(op.result.handle);
  } while (wanted && !next.empty());
  return {};
}

}  // namespace remotedram
