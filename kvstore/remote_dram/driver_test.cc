// TensorStore's own conformance suite, on the node at RDRAM_ADDR. It uses only keys under
// "driver_test/". It builds inside TensorStore's tree.

#include <gtest/gtest.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "tensorstore/internal/global_initializer.h"
#include "tensorstore/kvstore/kvstore.h"
#include "tensorstore/kvstore/operations.h"
#include "tensorstore/kvstore/spec.h"
#include "tensorstore/kvstore/test_util.h"
#include "tensorstore/util/status_testutil.h"

namespace tensorstore {
namespace {

std::string Address() {
  const char* address = std::getenv("RDRAM_ADDR");
  return address == nullptr ? "RDRAM_ADDR is not set!" : address;
}

TENSORSTORE_GLOBAL_INITIALIZER {
  for (const std::string transport : {"shm", "ucx", "tcp", "grpc"}) {
    for (const size_t value_size : {0, 1 << 20}) {
      internal::KeyValueStoreOpsTestParameters parameters;
      parameters.test_name = transport + std::to_string(value_size);
      parameters.value_size = value_size;
      parameters.get_store = [transport](auto use) {
        TENSORSTORE_ASSERT_OK_AND_ASSIGN(
            auto store,
            kvstore::Open({{"driver", "remote_dram"}, {"remote_addr", Address()}, {"transport", transport}, {"path", "driver_test/"}}).result());
        use(store);
        TENSORSTORE_ASSERT_OK(kvstore::DeleteRange(store, {}).result());
      };
      internal::RegisterKeyValueStoreOpsTests(parameters);
    }
  }
}

TEST(RemoteDram, SpecRoundTrips) {
  internal::KeyValueStoreSpecRoundtripOptions options;
  options.full_spec = {{"driver", "remote_dram"}, {"remote_addr", Address()}, {"transport", "grpc"}, {"timeout", "5s"}, {"path", "driver_test/spec/"}};
  internal::TestKeyValueStoreSpecRoundtrip(options);
  TENSORSTORE_ASSERT_OK(kvstore::DeleteRange(kvstore::Open(options.full_spec).value(), {}).result());
}

TEST(RemoteDram, UrlRoundTrips) {
  internal::TestKeyValueStoreUrlRoundtrip({{"driver", "remote_dram"}, {"remote_addr", "node1:7400"}, {"path", "a b/"}},
                                          "remote_dram://node1:7400/a%20b/");
  EXPECT_FALSE(kvstore::Spec::FromUrl("remote_dram:///a").ok());
  EXPECT_FALSE(kvstore::Spec::FromJson({{"driver", "remote_dram"}}).ok());
}

}  // namespace
}  // namespace tensorstore
