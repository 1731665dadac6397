// The order that streams and events promise. Work really runs at once, but counts as unfinished until it is
// waited for.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace virtual_gpu {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// This library's tables are never destroyed, because tensors may outlive its statics. One lock guards them
// all.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Counts {  // counters.py mirrors this struct
  uint64_t to_device, to_host, unpinned, syncs, races;
};
inline Counts counts;

// One operator, copy or launch. `time` counts the work of its stream, from 1.
struct Work {
  size_t stream = 0;
  uint64_t time = 0;
  const char* name = "";
};

// For each stream, the time up to which its work is known to be over.
class Clock {
 public:
  bool covers(const Work& work) const {
    return work.time <= (work.stream < times_.size() ? times_[work.stream] : 0);
  }
  void join(const Clock& other) {
    times_.resize(std::max(times_.size(), other.times_.size()));
    for (size_t n = 0; n < other.times_.size(); ++n) times_[n] = std::max(times_[n], other.times_[n]);
  }
  uint64_t tick(size_t stream) {
    times_.resize(std::max(times_.size(), stream + 1));
    return ++times_[stream];
  }

 private:
  std::vector<uint64_t> times_;
};

struct Timeline {
  DeviceIndex device;
  Clock clock;
};

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point recorded;
};

inline DeviceIndex device_count = 0;
inline thread_local DeviceIndex selected_device = 0;
inline thread_local c10::StreamId selected_streams[INT8_MAX] = {};

inline auto& timelines = *new std::deque<Timeline>;  // each device's default stream, and then the others
inline Clock& host_clock = *new Clock;
inline auto& sleeps = *new std::vector<Work>;

inline size_t number_of(Stream stream) { return stream.id() ? stream.id() : stream.device_index(); }
inline Clock& clock_of(Stream stream) { return timelines.at(number_of(stream)).clock; }

inline Device with_index(Device device) {
  return Device(c10::kCUDA, device.has_index() ? device.index() : selected_device);
}

inline Stream current_stream(Device device) {
  device = with_index(device);
  return Stream(Stream::UNSAFE, device, selected_streams[device.index()]);
}

inline Stream new_stream(Device device) {
  const Lock lock(mutex);
  timelines.push_back({with_index(device).index(), {}});
  return Stream(Stream::UNSAFE, with_index(device), timelines.size() - 1);
}

inline std::string describe_stream(size_t number) {
  const std::string device = "cuda:" + std::to_string(timelines[number].device);
  return (number < size_t(device_count) ? "the default stream" : "stream " + std::to_string(number)) +
         " of " + device;
}

inline Work enqueue(Stream stream, const char* name) {
  const Lock lock(mutex);
  return {number_of(stream), clock_of(stream).tick(number_of(stream)), name};
}

inline void wait_for(Stream waiting, Stream other) {
  const Lock lock(mutex);
  clock_of(waiting).join(clock_of(other));
}

inline void synchronize(const Clock& clock) {
  const Lock lock(mutex);
  ++counts.syncs;
  host_clock.join(clock);
}

inline void synchronize(Stream stream) {
  const Lock lock(mutex);
  synchronize(clock_of(stream));
}

// Work is over by the time that the host asks, unless it is behind a `_sleep` that the host has not waited
// for.
inline bool query(const Clock& clock) {
  const Lock lock(mutex);
  std::erase_if(sleeps, [](const Work& sleep) { return host_clock.covers(sleep); });
  for (const Work& sleep : sleeps)
    if (clock.covers(sleep)) return false;
  host_clock.join(clock);
  return true;
}

EXPORT void synchronize_device(int device) {
  const Lock lock(mutex);
  Clock all;
  for (const Timeline& timeline : timelines)
    if (timeline.device == device) all.join(timeline.clock);
  synchronize(all);
}

EXPORT void start_sleep() {
  const Lock lock(mutex);
  sleeps.push_back(enqueue(current_stream(c10::kCUDA), "sleep"));
}

EXPORT int get_stream(int device) { return selected_streams[device]; }
EXPORT void set_stream(int device, int id) { selected_streams[selected_device = device] = id; }

EXPORT void read_counts(Counts* into) {
  const Lock lock(mutex);
  *into = counts;
}

}  // namespace virtual_gpu
