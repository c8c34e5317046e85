#include "buffer_pool.h"

#include <cstdlib>

namespace remotedram {
namespace {

constexpr size_t kSmallestRegistered = 32 << 10;
constexpr size_t kMaxIdleBytes = 256 << 20;

// Rounds up by at most an eighth, so that chunks of about one size share buffers.
size_t CapacityFor(size_t size) {
  size_t step = 4096;
  while (step <= size / 16) step *= 2;
  return (size + step - 1) / step * step;
}

std::shared_ptr<char> Unregistered(size_t size) {
  return {static_cast<char*>(std::malloc(size == 0 ? 1 : size)), std::free};
}

}  // namespace

BufferPool::~BufferPool() {
  for (const auto& [capacity, block] : idle_) rdram_release(block.handle);
}

std::shared_ptr<char> BufferPool::Take(size_t size) {
  if (size < kSmallestRegistered) return Unregistered(size);
  const size_t capacity = CapacityFor(size);
  Block block{};
  {
    std::lock_guard lock(mutex_);
    if (auto found = idle_.find(capacity); found != idle_.end()) {
      block = found->second;
      idle_.erase(found);
      idle_bytes_ -= capacity;
    }
  }
  // Past the limit on locked memory, reads still work, with a copy.
  if (block.handle == 0 && rdram_alloc(client_, capacity, &block.data, &block.handle) != RDRAM_OK) {
    return Unregistered(size);
  }
  return {static_cast<char*>(block.data),
          [pool = shared_from_this(), capacity, block](char*) { pool->GiveBack(capacity, block); }};
}

void BufferPool::GiveBack(size_t capacity, Block block) {
  if (capacity > kMaxIdleBytes) {
    rdram_release(block.handle);
    return;
  }
  std::lock_guard lock(mutex_);
  // Older buffers make room, or sizes that are no longer read would keep it for good.
  while (idle_bytes_ + capacity > kMaxIdleBytes) {
    rdram_release(idle_.begin()->second.handle);
    idle_bytes_ -= idle_.begin()->first;
    idle_.erase(idle_.begin());
  }
  idle_.emplace(capacity, block);
  idle_bytes_ += capacity;
}

}  // namespace remotedram
