// What torch asks of a CUDA runtime: devices, streams, events and pinned memory.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device/allocator.h"
#include "device/pinned.h"

namespace virtual_gpu {

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(c10::kCUDA, selected_device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) selected_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, with_index(device));
  }
  Stream getNewStream(Device device, int) const override { return new_stream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return new_stream(device); }
  Stream exchangeStream(Stream stream) const override {
    const Stream before = current_stream(stream.device());
    selected_streams[stream.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const Stream& stream) const override {
    const Lock lock(mutex);
    return query(clock_of(stream));
  }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(DeviceIndex index) const override {
    synchronize_device(with_index(Device(c10::kCUDA, index)).index());
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_block(data.get(), stream);
  }

  static Event& event_at(void* handle) { return *static_cast<Event*>(handle); }

  // An event that was never recorded is null, and counts as over.
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    const Lock lock(mutex);
    if (!*event) *event = new Event;
    event_at(*event) = {clock_of(stream), std::chrono::steady_clock::now()};
  }
  void block(void* event, const Stream& stream) const override {
    const Lock lock(mutex);
    if (event) clock_of(stream).join(event_at(event).clock);
  }
  bool queryEvent(void* event) const override { return !event || query(event_at(event).clock); }
  void synchronizeEvent(void* event) const override {
    if (event) synchronize(event_at(event).clock);
  }
  double elapsedTime(void* first, void* second, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event_at(second).recorded - event_at(first).recorded)
        .count();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return selected_device; }
  bool isPinnedPtr(const void* data) const override { return pinned_until(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

inline void start_runtime(int count) {
  for (device_count = 0; device_count < count; ++device_count) timelines.push_back({device_count, {}});
  // Importing torch has already made the hooks of a build without CUDA, and there is no call to replace them.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

EXPORT int get_device() { return selected_device; }
EXPORT void set_device(int index) { selected_device = index; }

}  // namespace virtual_gpu
