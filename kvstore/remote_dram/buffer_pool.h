#ifndef REMOTEDRAM_KVSTORE_REMOTE_DRAM_BUFFER_POOL_H_
#define REMOTEDRAM_KVSTORE_REMOTE_DRAM_BUFFER_POOL_H_

#include <rdram.h>

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>

namespace remotedram {

// Memory for reads to land in. Large buffers are registered, so that RDMA fills them in place, and
// are reused, since registering costs more than a read. Safe for concurrent use.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  explicit BufferPool(rdram_handle client) : client_(client) {}
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  // Returns size bytes, which may outlive the client, or null if there is no memory.
  std::shared_ptr<char> Take(size_t size);

 private:
  struct Block {
    size_t capacity;
    void* data;
    rdram_handle handle;
  };

  // Returns a block to the pool, and frees the least recently used blocks if the pool is over its limit.
  void GiveBack(Block block);

  const rdram_handle client_;
  // Guards idle_ and idle_bytes_.
  std::mutex mutex_;
  // The blocks that are not in use, the most recently used first.
  std::list<Block> idle_;
  size_t idle_bytes_ = 0;
};

}  // namespace remotedram

#endif
