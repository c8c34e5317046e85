// A remotedram client that follows the rules of TensorStore's kvstore, but does not depend on TensorStore. So it can be
// built and tested without it.
//
// Generations are spelled as in TensorStore: empty for none or unknown, "\x02" for no value, and
// "\x00" and an id for a stored one. A condition in any other form matches nothing. A failed
// condition is a result, not an error.

#ifndef REMOTEDRAM_KVSTORE_REMOTE_DRAM_STORE_H_
#define REMOTEDRAM_KVSTORE_REMOTE_DRAM_STORE_H_

#include <rdram.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "buffer_pool.h"

namespace remotedram {

inline constexpr std::string_view kNoValue = "\x02";

struct Status {
  rdram_status code = RDRAM_OK;
  std::string message;

  bool ok() const { return code == RDRAM_OK; }
};

struct Options {
  std::string address, transport, devices;
  // The timeout of each call.
  int64_t timeout_ms = RDRAM_NO_TIMEOUT;
  // Accepts keys whose policy evicts or expires them. An array then reads a chunk that is gone as its fill value.
  bool allow_loss = false;
};

struct ReadRequest {
  std::string_view key, if_equal, if_not_equal;
  // The byte range. An end of -1 means the end of the value, and then a start of -n means the last n bytes. A range
  // that does not fit the value is an error.
  int64_t start = 0, end = -1;
};

struct ReadResult {
  enum class State { kConditionFailed, kMissing, kValue };

  State state = State::kConditionFailed;
  std::string generation;
  // The buffer that the bytes were read into. It may outlive the store.
  std::shared_ptr<const char> data;
  size_t size = 0;
};

// Calls block, and may be made concurrently.
class Store {
 public:
  static Status Open(const Options& options, std::unique_ptr<Store>* store);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  Status Read(const ReadRequest& request, ReadResult* result);
  // Write and Delete set generation to the key's new generation, or to empty if the condition fails.
  Status Write(std::string_view key, const std::vector<std::string_view>& parts, std::string_view if_equal,
               std::string* generation);
  Status Delete(std::string_view key, std::string_view if_equal, std::string* generation);
  // An empty end is no limit.
  Status DeleteRange(std::string_view start, std::string_view end);
  // Calls visit for each key in order, until it returns false.
  Status List(std::string_view start, std::string_view end,
              const std::function<bool(std::string_view key, uint64_t size)>& visit);

 private:
  Store(rdram_handle client, const Options& options);
  Status Run(rdram_op* op);
  // Runs a put or a delete under the condition if_equal.
  Status Change(rdram_op op, std::string_view if_equal, std::string* generation);

  const rdram_handle client_;
  const int64_t timeout_ms_;
  const bool allow_loss_;
  const std::shared_ptr<BufferPool> buffers_;
};

}  // namespace remotedram

#endif
