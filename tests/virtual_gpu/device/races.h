// The race check. Each byte of device memory and of pinned memory remembers the work that last wrote and read
// it.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <set>

#include "device/streams.h"

namespace virtual_gpu {

enum Mode { kRead, kWrite };

struct Access : Work {
  bool freed =
      false;  // it was to a block that has been freed, and that the allocator may have handed out again
};

// Bytes with one history.
struct Span {
  uint64_t end;
  Access write;
  std::vector<Access> reads;  // each stream's last since that write
};

inline auto& spans = *new std::map<uint64_t, Span>;  // by their start
inline bool checks_races = true;

inline void keep_latest(std::vector<Access>& accesses, const Access& access) {
  for (Access& known : accesses) {
    if (known.stream != access.stream) continue;
    if (known.time < access.time) known = access;
    return;
  }
  accesses.push_back(access);
}

// The first span that ends after the address.
inline auto span_from(uint64_t address) {
  const auto after = spans.upper_bound(address);
  return after != spans.begin() && std::prev(after)->second.end > address ? std::prev(after) : after;
}

// The first span from the address on, after cutting the one that lies across it.
inline auto cut_at(uint64_t address) {
  const auto span = span_from(address);
  if (span == spans.end() || span->first >= address) return span;
  const auto rest = spans.emplace_hint(std::next(span), address, span->second);
  span->second.end = address;
  return rest;
}

// Stops tracking these bytes, and returns each stream's last access to them.
inline std::vector<Access> forget(uint64_t start, uint64_t end) {
  std::vector<Access> last;
  for (auto span = span_from(start); span != spans.end() && span->first < end; span = spans.erase(span)) {
    keep_latest(last, span->second.write);
    for (const Access& read : span->second.reads) keep_latest(last, read);
  }
  return last;
}

// Raises unless `work`, or the host if that is null, comes after every access that conflicts with its own.
inline void check(uint64_t start, uint64_t end, Mode mode, const Work* work, const char* name) {
  const auto require = [&](const Access& earlier, const char* verb) {
    if (host_clock.covers(earlier) || (work && timelines[work->stream].clock.covers(earlier))) return;
    ++counts.races;
    for (const Timeline& timeline : timelines) host_clock.join(timeline.clock);  // so that it is raised once
    const std::string other = c10::str(earlier.name, " on ", describe_stream(earlier.stream));
    TORCH_CHECK(
        false, "Race: ", name, " on ", work ? describe_stream(work->stream) : "the host",
        mode == kWrite ? " writes " : " reads ", end - start, " bytes ",
        earlier.freed ? c10::str("that may be those of a tensor which was freed while ", other, " used it")
                      : c10::str("that ", other, " may still be ", verb),
        ". It has not waited for that stream", earlier.freed ? ", and there was no record_stream." : ".");
  };
  if (!checks_races) return;
  for (auto span = span_from(start); span != spans.end() && span->first < end; ++span) {
    require(span->second.write, "writing");
    if (mode == kRead) continue;
    for (const Access& read : span->second.reads) require(read, "reading");
  }
}

// The bytes must lie within one allocation.
inline void touch(uint64_t start, uint64_t end, Mode mode, const Work& work) {
  check(start, end, mode, &work, work.name);
  const auto first = cut_at(start), last = cut_at(end);
  if (mode == kRead) {
    for (auto span = first; span != last; ++span) keep_latest(span->second.reads, {work});
  } else if (first != last) {
    first->second = {std::prev(last)->second.end, {work}, {}};
    spans.erase(std::next(first), last);
  }
}

// Calls body(start, end) for each unbroken run of the tensor's bytes.
template <class Body>
void for_each_run(const at::Tensor& tensor, Body body) {
  if (!tensor.numel() || !tensor.storage().data()) return;
  std::multimap<uint64_t, int64_t> steps;  // the size of each dimension, by its stride in bytes
  for (int64_t n = 0; n < tensor.dim(); ++n)
    if (tensor.size(n) > 1) steps.emplace(tensor.stride(n) * tensor.itemsize(), tensor.size(n));
  uint64_t length = tensor.itemsize();
  for (; !steps.empty() && steps.begin()->first <= length; steps.erase(steps.begin()))
    length += steps.begin()->first * (steps.begin()->second - 1);
  const auto walk = [&](const auto& self, auto step, uint64_t start) -> void {
    if (step == steps.rend()) return body(start, start + length);
    for (int64_t n = 0; n < step->second; ++n) self(self, std::next(step), start + n * step->first);
  };
  walk(walk, steps.rbegin(), uint64_t(tensor.const_data_ptr()));
}

inline void touch(const at::Tensor& tensor, Mode mode, const Work& work) {
  const Lock lock(mutex);
  for_each_run(tensor, [&](uint64_t start, uint64_t end) { touch(start, end, mode, work); });
}

// The host's own accesses are over before any later work starts, so they leave no record.
inline void touch_on_host(const at::Tensor& tensor, Mode mode, const char* name) {
  const Lock lock(mutex);
  for_each_run(tensor, [&](uint64_t start, uint64_t end) { check(start, end, mode, nullptr, name); });
}

// No exception can pass through ctypes, so its text is returned.
template <class Body>
const char* error_of(Body body) {
  thread_local std::string error;
  try {
    const Lock lock(mutex);
    body();
    return nullptr;
  } catch (const c10::Error& caught) {
    return (error = caught.what_without_backtrace()).c_str();
  }
}

inline thread_local Work running_kernel;

EXPORT void begin_kernel(int device, int stream_id, const char* name) {
  static auto& names = *new std::set<std::string>;
  const Lock lock(mutex);
  const Stream stream(Stream::UNSAFE, Device(c10::kCUDA, device), stream_id);
  running_kernel = enqueue(stream, names.insert(c10::str("kernel ", name)).first->c_str());
}

EXPORT const char* touch_in_kernel(uint64_t start, uint64_t end, bool writes) {
  return error_of([&] { touch(start, end, writes ? kWrite : kRead, running_kernel); });
}

EXPORT void check_races(bool on) { checks_races = on; }

}  // namespace virtual_gpu
