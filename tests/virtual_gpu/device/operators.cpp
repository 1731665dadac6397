// torch's operators for the stand-in device. Those that make tensors and views are here. All others run
// their CPU kernel on copies, after the check that CUDA makes: their tensors must be on one device.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "device/accesses.h"
#include "device/runtime.h"

namespace virtual_gpu {
namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor alias =
      at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

[[nodiscard]] auto enter_operator() {
  return c10::make_scope_exit([before = std::exchange(inside_operator, true)] { inside_operator = before; });
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  if (!inside_operator) account_for_copy(to, from, non_blocking);
  const auto scope = enter_operator();
  on_host(to).copy_(on_host(from));
  return to;
}

void grow_storage(const Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                         tensor.storage_offset());
  if (needed > storage.nbytes()) resize_block(storage, needed);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(tensor);
  return tensor;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  Tensor result = to;
  return copy(result, from, non_blocking);
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  strides.size() == sizes.size() ? impl.set_sizes_and_strides(sizes, strides)
                                 : impl.set_sizes_contiguous(sizes);
  grow_storage(tensor);
  return tensor;
}

Tensor as_strided(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, offset);
}

at::Scalar item(const Tensor& tensor) { return tensor.cpu().item(); }

void record_stream(Tensor& tensor, Stream stream) { record_block(tensor.storage().data(), stream); }

optional<Device> common_device(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> given) {
  const std::string& name = op.schema().name();
  optional<Device> device;
  const auto check = [&](const Tensor& tensor, bool may_be_scalar) {
    if (!tensor.defined() || (may_be_scalar && tensor.is_cpu() && tensor.dim() == 0)) return;
    TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device, but ", name, " got ", *device, " and ",
                tensor.device());
    device = tensor.device();
  };
  const auto& declared = op.schema().arguments();
  for (size_t n = 0; n < given.size(); ++n) {
    const bool is_read = !is_written(declared[n]);
    if (given[n].isTensor()) check(given[n].toTensor(), is_read);
    if (!given[n].isTensorList()) continue;
    for (const Tensor& tensor : given[n].toTensorVector()) check(tensor, is_read && name != "aten::cat");
  }
  return device && device->is_cuda() ? device : std::nullopt;
}

// Whether the host needs the result, as for `equal`, or its size, as for `nonzero`.
bool makes_host_wait(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& declared = op.schema().arguments();
  const std::vector<c10::IValue> given = torch::jit::last(*stack, declared.size()).vec();
  const c10::OptionalDeviceGuard guard(common_device(op, given));
  if (inside_operator) return at::native::cpu_fallback(op, stack);
  const Status status = std::exchange(last_status, kSuccess);
  TORCH_CHECK(status == kSuccess, "CUDA error: an earlier call of the runtime failed with status ",
              int(status));

  const Stream stream = current_stream(c10::kCUDA);
  const Work work = enqueue(stream, op.schema().name().c_str());
  const auto scope = enter_operator();
  at::native::cpu_fallback(op, stack);
  // Only now do the outputs have their sizes.
  for (size_t n = 0; n < given.size(); ++n)
    touch_on_device(given[n], is_written(declared[n]) ? kWrite : kRead, work);
  for (const c10::IValue& result : torch::jit::last(*stack, op.schema().returns().size()))
    touch_on_device(result, kWrite, work);
  if (makes_host_wait(op)) synchronize(stream);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", as_strided);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&watch_operator>());
}

EXPORT void start_devices(int count) {
  start_runtime(count);
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::impl::tls_set_dispatch_key_included(kWatchKey, true);
}

}  // namespace virtual_gpu
