#include "buffer_pool.h"

#include <algorithm>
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
  for (const Block& block : idle_) rdram_release(block.handle);
}

std::shared_ptr<char> BufferPool::Take(size_t size) {
  if (size < kSmallestRegistered) return Unregistered(size);
  const size_t capacity = CapacityFor(size);
  Block block{capacity, nullptr, 0};
  {
    std::lock_guard lock(mutex_);
    auto found = std::find_if(idle_.begin(), idle_.end(), [&](const Block& idle) { return idle.capacity == capacity; });
    if (found != idle_.end()) {
      block = *found;
      idle_.erase(found);
      idle_bytes_ -= capacity;
    }
  }
  // Registering fails past the limit on locked memory. Reads into unregistered memory still work, but cost a copy.
  if (block.handle == 0 && rdram_alloc(client_, capacity, &block.data, &block.handle) != RDRAM_OK) {
    return Unregistered(size);
  }
  return {static_cast<char*>(block.data), [pool = shared_from_this(), block](char*) { pool->GiveBack(block); }};
}

void BufferPool::GiveBack(Block block) {
  std::lock_guard lock(mutex_);
  idle_.insert(block.capacity > kMaxIdleBytes ? idle_.end() : idle_.begin(), block);
  for (idle_bytes_ += block.capacity; idle_bytes_ > kMaxIdleBytes; idle_.pop_back()) {
    rdram_release(idle_.back().handle);
    idle_bytes_ -= idle_.back().capacity;
  }
}

}  // namespace remotedram
