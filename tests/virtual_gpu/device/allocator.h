// Device memory is host memory, with a record of each allocation's size and device.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StorageImpl.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device/runtime.h"

namespace virtual_gpu {

struct Allocation {  // as in core/warp.h
  uint64_t start, size;
  int device;
};

struct Ledger {
  std::mutex mutex;
  std::map<uint64_t, Allocation> allocations;
  std::map<int, uint64_t> allocated, peak;
};
// Never destroyed, because tensors may outlive this library's statics.
inline Ledger& ledger = *new Ledger;

struct Allocator final : c10::Allocator {
  static constexpr size_t kAlignment = 512;

  // A gap follows each allocation, so that a small overrun cannot land in the next one.
  static size_t padded(size_t size) { return (size / kAlignment + 2) * kAlignment; }

  c10::DataPtr allocate(size_t size) override {
    const Device device(c10::kCUDA, selected_device);
    if (!size) return {nullptr, device};
    void* data = aligned_alloc(kAlignment, padded(size));
    TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", size, " bytes.");
    memset(data, 0xff, size);  // NaN in every float format, so that reading it before writing it shows
    const std::lock_guard lock(ledger.mutex);
    ledger.allocations[uint64_t(data)] = {uint64_t(data), size, selected_device};
    ledger.peak[selected_device] =
        std::max(ledger.peak[selected_device], ledger.allocated[selected_device] += size);
    return {data, data, &release, device};
  }

  static void release(void* data) {
    const std::lock_guard lock(ledger.mutex);
    const Allocation allocation = ledger.allocations.extract(uint64_t(data)).mapped();
    ledger.allocated[allocation.device] -= allocation.size;
    free(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline Allocator allocator;
REGISTER_ALLOCATOR(c10::kCUDA, &allocator)

EXPORT void resize_storage(c10::StorageImpl* storage, size_t size) {
  const c10::DeviceGuard guard(storage->device());
  c10::DataPtr resized = allocator.allocate(size);
  if (const size_t kept = std::min(size, storage->nbytes())) memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(size);
}

// Finds the allocation that holds an address, or that the address has just overrun.
EXPORT bool find_allocation(uint64_t address, Allocation* found) {
  const std::lock_guard lock(ledger.mutex);
  const auto after = ledger.allocations.upper_bound(address);
  if (after == ledger.allocations.begin()) return false;
  *found = std::prev(after)->second;
  return address - found->start < Allocator::padded(found->size);
}

EXPORT uint64_t allocated_bytes(int device) {
  const std::lock_guard lock(ledger.mutex);
  return ledger.allocated[device];
}

EXPORT uint64_t peak_bytes(int device) {
  const std::lock_guard lock(ledger.mutex);
  return ledger.peak[device];
}

EXPORT void reset_peak(int device) {
  const std::lock_guard lock(ledger.mutex);
  ledger.peak[device] = ledger.allocated[device];
}

}  // namespace virtual_gpu
