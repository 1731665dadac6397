// Pinned host memory: what a program registers, and what torch allocates for `pin_memory`.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <bit>

#include "device/races.h"

namespace virtual_gpu {

struct Pinned {
  uint64_t end, charged;
};

inline auto& pinned = *new std::map<uint64_t, Pinned>;  // by their start
inline uint64_t pinned_total = 0, pinning_limit = UINT64_MAX;

// The end of the pinned range that holds the address, or 0.
inline uint64_t pinned_until(const void* address) {
  const Lock lock(mutex);
  const auto after = pinned.upper_bound(uint64_t(address));
  const uint64_t end = after == pinned.begin() ? 0 : std::prev(after)->second.end;
  return end > uint64_t(address) ? end : 0;
}

inline void pin(uint64_t start, uint64_t size, uint64_t charged) {
  pinned[start] = {start + size, charged};
  spans[start] = {start + size, {}, {}};
  pinned_total += charged;
}

inline void unpin(uint64_t start) {
  const Pinned range = pinned.extract(start).mapped();
  forget(start, range.end);
  pinned_total -= range.charged;
}

// Like torch's, it rounds sizes up to powers of two, and a block may be freed while a copy still uses it.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, Device(c10::kCPU)};
    const Lock lock(mutex);
    TORCH_CHECK(pinned_total + std::bit_ceil(size) <= pinning_limit, "CUDA error: out of memory");
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(size);
    pin(uint64_t(data), size, std::bit_ceil(size));
    return {data, data, &release, Device(c10::kCPU)};
  }

  static void release(void* data) {
    const Lock lock(mutex);
    unpin(uint64_t(data));
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline PinnedAllocator pinned_allocator;

// The values of cudaError_t.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kAlreadyRegistered = 712,
  kNotRegistered = 713
};

// CUDA keeps a failed call's status, and torch raises it after the thread's next kernel.
inline thread_local Status last_status = kSuccess;

EXPORT Status register_host(uint64_t start, uint64_t size) {
  const Lock lock(mutex);
  if (!start || !size) return last_status = kInvalidValue;
  const auto next = span_from(start);
  if (next != spans.end() && next->first < start + size) return last_status = kAlreadyRegistered;
  if (pinned_total + size > pinning_limit) return last_status = kOutOfMemory;
  pin(start, size, size);
  return kSuccess;
}

EXPORT const char* unregister_host(uint64_t start, Status* status) {
  return error_of([&] {
    *status = pinned.contains(start) ? kSuccess : last_status = kNotRegistered;
    if (*status != kSuccess) return;
    check(start, pinned[start].end, kWrite, nullptr, "cudaHostUnregister");
    unpin(start);
  });
}

EXPORT uint64_t pinned_bytes() { return pinned_total; }
EXPORT uint64_t exchange_pinning_limit(uint64_t limit) { return std::exchange(pinning_limit, limit); }

}  // namespace virtual_gpu
