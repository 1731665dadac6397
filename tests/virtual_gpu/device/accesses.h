// Which bytes torch's operators, copies and collectives touch, on which stream, and when the host waits for
// them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "device/pinned.h"

namespace virtual_gpu {

// Set while an operator's CPU kernel runs. The copies that this takes are not the program's.
inline thread_local bool inside_operator = false;

template <class Body>
void for_each_tensor(const c10::IValue& value, Body body) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, body);
  } else if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.defined() && tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python))
      body(tensor);
  }
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline void touch_on_device(const c10::IValue& value, Mode mode, const Work& work) {
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    if (tensor.is_cuda()) touch(tensor, mode, work);
  });
}

inline bool is_pinned(const at::Tensor& tensor) {
  return tensor.is_cpu() && pinned_until(tensor.storage().data());
}

// Whether the GPU reaches the host's tensor itself. Otherwise the host goes through a buffer of its own.
inline bool is_direct(const at::Tensor& host, const at::Tensor& device) {
  const bool alike = host.is_non_overlapping_and_dense() && host.strides() == device.strides() &&
                     host.dtype() == device.dtype();
  const uint64_t end = pinned_until(host.const_data_ptr());
  if (!end || !(alike || host.is_contiguous())) return false;
  TORCH_CHECK(uint64_t(host.const_data_ptr()) + host.nbytes() <= end,
              "CUDA error: invalid argument. The copy reaches beyond the range that was pinned.");
  return true;
}

inline void account_for_copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const Lock lock(mutex);
  const Stream stream = current_stream(from.is_cuda() ? from.device() : to.device());
  if (to.is_cuda() &&
      from.is_cuda()) {  // between two GPUs, torch makes each one's stream wait for the other's
    const Stream other = to.device() == from.device() ? stream : current_stream(to.device());
    wait_for(stream, other);
    const Work work = enqueue(stream, "a copy");
    touch(from, kRead, work);
    touch(to, kWrite, work);
    return wait_for(other, stream);
  }
  const bool inwards = to.is_cuda();
  const at::Tensor &host = inwards ? from : to, &device = inwards ? to : from;
  const Mode host_mode = inwards ? kRead : kWrite;
  const bool direct = is_direct(host, device);
  const Work work = enqueue(stream, inwards ? "a copy to the device" : "a copy to the host");
  (inwards ? counts.to_device : counts.to_host) += to.nbytes();
  if (!direct) counts.unpinned += to.nbytes();
  touch(device, inwards ? kWrite : kRead, work);
  direct ? touch(host, host_mode, work) : touch_on_host(host, host_mode, work.name);
  if (!non_blocking || !(direct || inwards)) synchronize(stream);
}

// As under NCCL without async_op, it runs on the current stream. Its first argument takes the result.
inline void account_for_collective(const char* name, at::ArrayRef<c10::IValue> given) {
  for (const c10::IValue& value : given) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_cuda()) return;
      TORCH_CHECK(tensor.scalar_type() != at::kShort, "NCCL takes no int16, but ", name, " got it.");
      touch(tensor, &value == given.begin() ? kWrite : kRead, enqueue(current_stream(tensor.device()), name));
    });
  }
}

// Other operators only call these, or look at no values.
inline bool computes_on_host(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> given) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") return given[0].toTensor().is_cpu() && given[1].toTensor().is_cpu();
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && name != "aten::set_" &&
         name != "aten::is_set_to" && !op.hasTag(at::Tag::inplace_view);
}

inline void account_for_host_operator(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> given) {
  const auto& declared = op.schema().arguments();
  for (size_t n = 0; n < given.size(); ++n) {
    if (declared[n].alias_info() && !is_written(declared[n])) continue;  // it makes a view
    for_each_tensor(given[n], [&](const at::Tensor& tensor) {
      if (is_pinned(tensor) && computes_on_host(op, given))
        touch_on_host(tensor, is_written(declared[n]) ? kWrite : kRead, op.schema().name().c_str());
    });
  }
}

// A key that torch leaves free. It sees every call of the thread that has it on, and of that thread's
// backward passes.
constexpr c10::DispatchKey kWatchKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

inline void watch_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  if (op.schema().name().starts_with("c10d::")) account_for_collective(op.schema().name().c_str(), given);
  if (pinned_total && !inside_operator) account_for_host_operator(op, given);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatchKey), stack);
}

}  // namespace virtual_gpu
