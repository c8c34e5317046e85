// The TensorStore driver "remote_dram". It only translates between TensorStore's types and the class Store of
// store.h, which has the behaviour.

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "store.h"
#include "tensorstore/internal/cache_key/absl_time.h"
#include "tensorstore/internal/intrusive_ptr.h"
#include "tensorstore/internal/json_binding/absl_time.h"
#include "tensorstore/internal/json_binding/json_binding.h"
#include "tensorstore/internal/thread/thread_pool.h"
#include "tensorstore/internal/uri/parse.h"
#include "tensorstore/internal/uri/percent_coder.h"
#include "tensorstore/kvstore/driver.h"
#include "tensorstore/kvstore/generation.h"
#include "tensorstore/kvstore/key_range.h"
#include "tensorstore/kvstore/operations.h"
#include "tensorstore/kvstore/read_result.h"
#include "tensorstore/kvstore/registry.h"
#include "tensorstore/kvstore/spec.h"
#include "tensorstore/kvstore/supported_features.h"
#include "tensorstore/kvstore/url_registry.h"
#include "tensorstore/serialization/absl_time.h"
#include "tensorstore/util/execution/execution.h"
#include "tensorstore/util/executor.h"
#include "tensorstore/util/future.h"
#include "tensorstore/util/garbage_collection/fwd.h"
#include "tensorstore/util/result.h"
#include "tensorstore/util/status.h"

namespace tensorstore {
namespace {

namespace jb = internal_json_binding;
using kvstore::ReadResult;
using kvstore::SupportedFeatures;

absl::StatusCode CodeOf(rdram_status code) {
  switch (code) {
    case RDRAM_OK: return absl::StatusCode::kOk;
    case RDRAM_OUT_OF_RANGE: return absl::StatusCode::kOutOfRange;
    case RDRAM_INVALID: return absl::StatusCode::kInvalidArgument;
    case RDRAM_TOO_LARGE:
    case RDRAM_FULL: return absl::StatusCode::kResourceExhausted;
    case RDRAM_DENIED: return absl::StatusCode::kPermissionDenied;
    case RDRAM_DATA_LOST: return absl::StatusCode::kDataLoss;
    case RDRAM_UNAVAILABLE: return absl::StatusCode::kUnavailable;
    case RDRAM_TIMED_OUT: return absl::StatusCode::kDeadlineExceeded;
    case RDRAM_FORKED: return absl::StatusCode::kFailedPrecondition;
    // A write whose outcome is unknown must not look safe to retry.
    default: return absl::StatusCode::kUnknown;
  }
}

absl::Status Convert(const remotedram::Status& status) { return {CodeOf(status.code), status.message}; }

// The library's calls block, so they get threads of their own.
const Executor& Threads() {
  static const Executor* const threads = new Executor(internal::DetachedThreadPool(32));
  return *threads;
}

template <typename T, typename Work>
Future<T> InBackground(Work work) {
  auto [promise, future] = PromiseFuturePair<T>::Make();
  Threads()([promise = std::move(promise), work = std::move(work)]() mutable {
    if (promise.result_needed()) promise.SetResult(work());
  });
  return std::move(future);
}

struct RemoteDramSpecData {
  std::string remote_addr, transport, devices;
  absl::Duration timeout = absl::Seconds(60);
  bool allow_loss = false;

  constexpr static auto ApplyMembers = [](auto&& x, auto f) {
    return f(x.remote_addr, x.transport, x.devices, x.timeout, x.allow_loss);
  };

  constexpr static auto default_json_binder = jb::Object(
      jb::Member("remote_addr", jb::Projection<&RemoteDramSpecData::remote_addr>()),
      jb::Member("transport", jb::Projection<&RemoteDramSpecData::transport>(jb::DefaultInitializedValue<jb::kNeverIncludeDefaults>())),
      jb::Member("devices", jb::Projection<&RemoteDramSpecData::devices>(jb::DefaultInitializedValue<jb::kNeverIncludeDefaults>())),
      jb::Member("allow_loss", jb::Projection<&RemoteDramSpecData::allow_loss>(jb::DefaultInitializedValue<jb::kNeverIncludeDefaults>())),
      jb::Member("timeout", jb::Projection<&RemoteDramSpecData::timeout>(
                                jb::DefaultValue<jb::kNeverIncludeDefaults>([](auto* t) { *t = absl::Seconds(60); }))));
};

class RemoteDramSpec : public internal_kvstore::RegisteredDriverSpec<RemoteDramSpec, RemoteDramSpecData> {
 public:
  static constexpr char id[] = "remote_dram";

  Future<kvstore::DriverPtr> DoOpen() const override;

  Result<std::string> ToUrl(std::string_view path) const override {
    if (!data_.transport.empty() || !data_.devices.empty() || data_.timeout != RemoteDramSpecData{}.timeout || data_.allow_loss) {
      return absl::InvalidArgumentError("a URL cannot hold \"transport\", \"devices\", \"timeout\" or \"allow_loss\"");
    }
    return absl::StrCat(id, "://", data_.remote_addr, "/", internal_uri::PercentEncodeKvStoreUriPath(path));
  }
};

// Pending work holds its own reference to the store, since callers may drop the driver.
class RemoteDramDriver : public internal_kvstore::RegisteredDriver<RemoteDramDriver, RemoteDramSpec> {
 public:
  RemoteDramDriver(SpecData spec, std::shared_ptr<remotedram::Store> store) : spec_(std::move(spec)), store_(std::move(store)) {}

  Future<ReadResult> Read(Key key, ReadOptions options) override {
    return InBackground<ReadResult>([store = store_, key = std::move(key), conditions = std::move(options.generation_conditions),
                                     range = options.byte_range]() -> Result<ReadResult> {
      const absl::Time before = absl::Now();
      remotedram::ReadResult found;
      TENSORSTORE_RETURN_IF_ERROR(Convert(store->Read(
          {key, conditions.if_equal.value, conditions.if_not_equal.value, range.inclusive_min, range.exclusive_max}, &found)));
      TimestampedStorageGeneration stamp{StorageGeneration{std::move(found.generation)}, before};
      switch (found.state) {
        case remotedram::ReadResult::State::kMissing: return ReadResult::Missing(std::move(stamp));
        case remotedram::ReadResult::State::kConditionFailed: return ReadResult::Unspecified(std::move(stamp));
        default: return ReadResult::Value(absl::MakeCordFromExternal({found.data.get(), found.size}, [data = found.data] {}), std::move(stamp));
      }
    });
  }

  Future<TimestampedStorageGeneration> Write(Key key, std::optional<Value> value, WriteOptions options) override {
    return InBackground<TimestampedStorageGeneration>(
        [store = store_, key = std::move(key), value = std::move(value),
         if_equal = std::move(options.generation_conditions.if_equal)]() -> Result<TimestampedStorageGeneration> {
          TimestampedStorageGeneration stamp{StorageGeneration::Unknown(), absl::Now()};
          std::string* generation = &stamp.generation.value;
          TENSORSTORE_RETURN_IF_ERROR(Convert(value ? store->Write(key, {value->chunk_begin(), value->chunk_end()}, if_equal.value, generation)
                                                    : store->Delete(key, if_equal.value, generation)));
          return stamp;
        });
  }

  Future<const void> DeleteRange(KeyRange range) override {
    return InBackground<void>([store = store_, range = std::move(range)] {
      return MakeResult(Convert(store->DeleteRange(range.inclusive_min, range.exclusive_max)));
    });
  }

  void ListImpl(ListOptions options, ListReceiver receiver) override {
    Threads()([store = store_, options = std::move(options), receiver = std::move(receiver)]() mutable {
      std::atomic<bool> cancelled{false};
      execution::set_starting(receiver, [&cancelled] { cancelled = true; });
      const absl::Status status = Convert(store->List(options.range.inclusive_min, options.range.exclusive_max, [&](std::string_view key, uint64_t size) {
        if (cancelled) return false;
        key.remove_prefix(std::min(options.strip_prefix_length, key.size()));
        execution::set_value(receiver, kvstore::ListEntry{std::string(key), kvstore::ListEntry::checked_size(size)});
        return true;
      }));
      if (status.ok()) {
        execution::set_done(receiver);
      } else {
        execution::set_error(receiver, status);
      }
      execution::set_stopping(receiver);
    });
  }

  SupportedFeatures GetSupportedFeatures(const KeyRange&) const override {
    return SupportedFeatures::kSingleKeyAtomicReadModifyWrite | SupportedFeatures::kAtomicWriteWithoutOverwrite;
  }

  absl::Status GetBoundSpecData(SpecData& spec) const {
    spec = spec_;
    return absl::OkStatus();
  }

 private:
  const SpecData spec_;
  const std::shared_ptr<remotedram::Store> store_;
};

Future<kvstore::DriverPtr> RemoteDramSpec::DoOpen() const {
  return InBackground<kvstore::DriverPtr>([spec = data_]() -> Result<kvstore::DriverPtr> {
    if (spec.timeout < absl::Milliseconds(1)) return absl::InvalidArgumentError("\"timeout\" must be at least 1ms");
    std::unique_ptr<remotedram::Store> store;
    TENSORSTORE_RETURN_IF_ERROR(
        Convert(remotedram::Store::Open({spec.remote_addr, spec.transport, spec.devices, absl::ToInt64Milliseconds(spec.timeout), spec.allow_loss}, &store)));
    return kvstore::DriverPtr(internal::MakeIntrusivePtr<RemoteDramDriver>(spec, std::move(store)));
  });
}

Result<kvstore::Spec> ParseUrl(std::string_view url) {
  const auto parsed = internal_uri::ParseGenericUri(url);
  TENSORSTORE_RETURN_IF_ERROR(internal_uri::EnsureSchemaWithAuthorityDelimiter(parsed, RemoteDramSpec::id));
  TENSORSTORE_RETURN_IF_ERROR(internal_uri::EnsureNoQueryOrFragment(parsed));
  if (parsed.authority.empty()) return absl::InvalidArgumentError("expected remote_dram://HOST:PORT/PATH");
  TENSORSTORE_ASSIGN_OR_RETURN(std::string path, internal_uri::PercentDecode(absl::StripPrefix(parsed.path, "/")));
  auto spec = internal::MakeIntrusivePtr<RemoteDramSpec>();
  spec->data_.remote_addr = parsed.authority;
  return {std::in_place, std::move(spec), std::move(path)};
}

}  // namespace
}  // namespace tensorstore

TENSORSTORE_DECLARE_GARBAGE_COLLECTION_NOT_REQUIRED(tensorstore::RemoteDramDriver)

namespace {
const tensorstore::internal_kvstore::DriverRegistration<tensorstore::RemoteDramSpec> registration;
const tensorstore::internal_kvstore::UrlSchemeRegistration url_registration{tensorstore::RemoteDramSpec::id, tensorstore::ParseUrl};
}  // namespace
