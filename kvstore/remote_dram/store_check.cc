// Checks that Store follows TensorStore's rules, on an empty node.
//
//   store_check ADDRESS TRANSPORT DEVICES

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "store.h"

#define CHECK(condition) ((condition) ? void() : Fail(__LINE__, #condition))

namespace remotedram {
namespace {

using State = ReadResult::State;

void Fail(int line, const char* condition) {
  std::fprintf(stderr, "line %d: %s: %s\n", line, condition, rdram_last_error());
  std::_Exit(1);
}

std::string_view BytesOf(const ReadResult& result) { return {result.data.get(), result.size}; }

ReadResult Read(Store& store, const ReadRequest& request) {
  ReadResult result;
  CHECK(store.Read(request, &result).ok());
  return result;
}

std::string Write(Store& store, std::string_view key, const std::vector<std::string_view>& parts, std::string_view if_equal = {}) {
  std::string generation;
  CHECK(store.Write(key, parts, if_equal, &generation).ok());
  return generation;
}

void Ranges(Store& store) {
  Write(store, "k", {"01234", "", "56789"});
  CHECK(BytesOf(Read(store, {"k"})) == "0123456789");
  CHECK(BytesOf(Read(store, {"k", "", "", 2, 5})) == "234");
  CHECK(BytesOf(Read(store, {"k", "", "", -3, -1})) == "789");
  const ReadResult probe = Read(store, {"k", "", "", 0, 0});
  CHECK(probe.state == State::kValue && probe.size == 0);
  ReadResult unused;
  for (auto [start, end] : {std::pair<int64_t, int64_t>{11, -1}, {-11, -1}, {0, 11}, {0, INT64_MAX}, {INT64_MIN, -1}}) {
    CHECK(store.Read({"k", "", "", start, end}, &unused).code == RDRAM_OUT_OF_RANGE);
  }
  CHECK(store.Read({"k", "", "", 5, 2}, &unused).code == RDRAM_INVALID);
}

void Conditions(Store& store) {
  const std::string current = Write(store, "c", {}, kNoValue);
  CHECK(current.size() == 17 && current[0] == '\0');
  std::string generation;
  for (const std::string& wrong : {std::string(kNoValue), current.substr(1), std::string(17, '\0'), '\x01' + current.substr(1)}) {
    CHECK(Write(store, "c", {"x"}, wrong).empty());
    CHECK(store.Delete("c", wrong, &generation).ok() && generation.empty());
    const ReadResult refused = Read(store, {"c", wrong, "", 0, 99});
    CHECK(refused.state == State::kConditionFailed && refused.generation == current);
    CHECK(Read(store, {"c", current, wrong}).state == State::kValue);
  }
  CHECK(Read(store, {"c", "", current}).state == State::kConditionFailed);
  CHECK(store.Delete("c", current, &generation).ok() && generation == kNoValue);
  const ReadResult missing = Read(store, {"c", current, kNoValue, 0, 99});
  CHECK(missing.state == State::kMissing && missing.generation == kNoValue);
}

// All writers append to one value, so it keeps outgrowing the readers' buffers.
void RacingWriters(Store& store) {
  constexpr int kWriters = 8, kAppends = 20, kPiece = 500;
  std::vector<std::thread> writers;
  for (char mark = 0; mark < kWriters; mark++) {
    writers.emplace_back([&store, piece = std::string(kPiece, mark)] {
      for (int done = 0, tries = 0; done < kAppends; tries++) {
        CHECK(tries < kWriters * kAppends);
        const ReadResult old = Read(store, {"log"});
        done += !Write(store, "log", {BytesOf(old), piece}, old.generation).empty();
      }
    });
  }
  for (std::thread& writer : writers) writer.join();
  CHECK(Read(store, {"log"}).size == kWriters * kAppends * kPiece);
}

void Listing(Store& store) {
  for (int i = 10000; i < 11200; i++) Write(store, "l" + std::to_string(i), {"ab"});
  int next = 10100;
  const auto visit = [&next](std::string_view key, uint64_t size) {
    CHECK(key == "l" + std::to_string(next++) && size == 2);
    return next != 10103;
  };
  CHECK(store.List("l101", "l2", visit).ok() && next == 10103);
  CHECK(store.DeleteRange("", "l10103").ok() && store.List("", "l2", visit).ok() && next == 11200);
  CHECK(store.DeleteRange("", "").ok() && store.List("", "", visit).ok() && next == 11200);
}

void BuffersAreReusedAndOutliveTheStore(std::unique_ptr<Store> store) {
  std::string value(3 << 20, 0);
  for (size_t i = 0; i < value.size(); i++) value[i] = static_cast<char>(i % 251);
  Write(*store, "large", {value});
  const char* const first = Read(*store, {"large"}).data.get();
  const ReadResult whole = Read(*store, {"large"}), rest = Read(*store, {"large", "", "", 1});
  store.reset();
  CHECK(whole.data.get() == first && BytesOf(whole) == value && BytesOf(rest) == value.substr(1));
}

// The node must have a policy that makes the prefix "cache/" a cache.
void KeysThatMayVanish(Store& store, Options options) {
  ReadResult result;
  std::string generation;
  CHECK(store.Read({"cache/k"}, &result).code == RDRAM_DENIED && store.Write("cache/k", {"v"}, "", &generation).code == RDRAM_DENIED);
  options.allow_loss = true;
  std::unique_ptr<Store> lossy;
  CHECK(Store::Open(options, &lossy).ok());
  Write(*lossy, "cache/k", {"v"});
  CHECK(BytesOf(Read(*lossy, {"cache/k"})) == "v");
}

void CheckAll(const Options& options) {
  std::unique_ptr<Store> store;
  const Status refused = Store::Open({options.address, "pigeon"}, &store);
  CHECK(refused.code == RDRAM_INVALID && refused.message.find("pigeon") != std::string::npos && !store);
  CHECK(Store::Open(options, &store).ok());
  Ranges(*store);
  Conditions(*store);
  RacingWriters(*store);
  Listing(*store);
  KeysThatMayVanish(*store, options);
  BuffersAreReusedAndOutliveTheStore(std::move(store));
}

}  // namespace
}  // namespace remotedram

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  remotedram::CheckAll({argv[1], argv[2], argv[3]});
}
