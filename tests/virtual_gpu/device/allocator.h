// Device memory is host memory, with a record of each allocation's size, device and stream.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StorageImpl.h>

#include <cstring>

#include "device/races.h"

namespace virtual_gpu {

struct Allocation {  // as in core/warp.h
  uint64_t start, size;
  int device;
};

struct Block : Allocation {
  size_t stream;
  std::set<size_t> recorded;  // the streams given to record_stream
};

struct Usage {
  uint64_t allocated = 0, peak = 0, limit = UINT64_MAX;
};

inline auto& blocks = *new std::map<uint64_t, Block>;
inline auto& usages = *new std::map<int, Usage>;
// torch hands a freed block out again at once, on the stream that allocated it. Any new block of that stream
// could be any of them, so it inherits the accesses that these have had.
inline auto& pools = *new std::map<size_t, std::vector<Access>>;

struct Allocator final : c10::Allocator {
  static constexpr size_t kAlignment = 512;

  // A gap follows each allocation, so that a small overrun cannot land in the next one.
  static size_t padded(size_t size) { return (size / kAlignment + 2) * kAlignment; }

  c10::DataPtr allocate(size_t size) override {
    const Device device(c10::kCUDA, selected_device);
    if (!size) return {nullptr, device};
    const Lock lock(mutex);
    Usage& usage = usages[selected_device];
    void* data = usage.allocated + size <= usage.limit ? aligned_alloc(kAlignment, padded(size)) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", size, " bytes.");
    memset(data, 0xff, size);  // NaN in every float format, so that reading it before writing it shows
    const uint64_t start = uint64_t(data), stream = number_of(current_stream(device));
    blocks[start] = {{start, size, selected_device}, stream, {}};
    spans[start] = {start + size, {}, pools[stream]};
    usage.peak = std::max(usage.peak, usage.allocated += size);
    return {data, data, &release, device};
  }

  static void release(void* data) {
    const Lock lock(mutex);
    const Block block = blocks.extract(uint64_t(data)).mapped();
    Clock awaited;
    for (const size_t stream : block.recorded) awaited.join(timelines[stream].clock);
    for (Access access : forget(block.start, block.start + block.size)) {
      access.freed = true;
      if (!awaited.covers(access)) keep_latest(pools[block.stream], access);
    }
    usages[block.device].allocated -= block.size;
    free(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline Allocator allocator;
REGISTER_ALLOCATOR(c10::kCUDA, &allocator)

// As in torch, a block's own stream needs no record, and gets none.
inline void record_block(const void* start, Stream stream) {
  const Lock lock(mutex);
  const auto block = blocks.find(uint64_t(start));
  if (block != blocks.end() && block->second.stream != number_of(stream))
    block->second.recorded.insert(number_of(stream));
}

inline void resize_block(c10::StorageImpl& storage, size_t size) {
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr resized = allocator.allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes())) {
    const Lock lock(mutex);
    const Work work = enqueue(current_stream(storage.device()), "resize_");
    touch(uint64_t(storage.data()), uint64_t(storage.data()) + kept, kRead, work);
    touch(uint64_t(resized.get()), uint64_t(resized.get()) + kept, kWrite, work);
    memcpy(resized.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(size);
}

EXPORT const char* resize_storage(c10::StorageImpl* storage, size_t size) {
  return error_of([&] { resize_block(*storage, size); });
}

// Finds the allocation that holds an address, or that the address has just overrun.
EXPORT bool find_allocation(uint64_t address, Allocation* found) {
  const Lock lock(mutex);
  const auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return false;
  *found = std::prev(after)->second;
  return address - found->start < Allocator::padded(found->size);
}

EXPORT uint64_t allocated_bytes(int device) {
  const Lock lock(mutex);
  return usages[device].allocated;
}

EXPORT uint64_t peak_bytes(int device) {
  const Lock lock(mutex);
  return usages[device].peak;
}

EXPORT void reset_peak(int device) {
  const Lock lock(mutex);
  usages[device].peak = usages[device].allocated;
}

EXPORT void limit_memory(int device, uint64_t limit) {
  const Lock lock(mutex);
  usages[device].limit = limit;
}

}  // namespace virtual_gpu
