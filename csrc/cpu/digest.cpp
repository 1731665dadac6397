// Sums up, in one word for each slot, everything about its tensors that a table row depends on.
// It includes no header of Python or torch: ops/tensors/digest.py hands it the few functions of their stable
// C interfaces that it needs, and holds Python's lock.
#include "base.h"

namespace halfstep {

using Object = const char*;
template <class T>
using Getter = i32 (*)(const void* tensor, T* result);

struct Interface {
  Object (*list_item)(Object list, i64 index);
  Object (*dict_item)(Object dict, Object key);
  Getter<i32> layout, dtype, device_type, device_index;
  Getter<i64> dim;
  Getter<const i64*> sizes, strides;
  Getter<u64> address;
  i64 strided;
  Object tensor_type, parameter_type, dict_type;
  i64 type_offset, handle_offset;  // within a Python object
};

// Zero stands for anything that is not a plain dense tensor.
static u64 with_tensor(const Interface& api, u64 digest, Object object, bool with_address) {
  if (!digest || !object) return 0;
  const Object type = read<Object>(object + api.type_offset);
  if (type != api.tensor_type && type != api.parameter_type) return 0;
  const void* tensor = object + api.handle_offset;
  i32 layout, dtype, device_type = 0, device_index = 0;
  i64 dim;
  const i64 *sizes = nullptr, *strides = nullptr;
  u64 address = 0;  // which also tells the device
  if (api.layout(tensor, &layout) || layout != api.strided || api.dtype(tensor, &dtype) ||
      api.dim(tensor, &dim) || (dim > 0 && (api.sizes(tensor, &sizes) || api.strides(tensor, &strides))) ||
      (with_address ? api.address(tensor, &address)
                    : api.device_type(tensor, &device_type) || api.device_index(tensor, &device_index))) {
    return 0;
  }
  const auto mix = [&](u64 word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    digest ^= digest >> 29;
  };
  mix(address);
  mix(u64(u16(dtype)) << 48 | u64(u16(device_type)) << 32 | u64(u16(device_index)) << 16 | u64(dim));
  for (i64 i = 0; i < dim; ++i) mix(sizes[i]), mix(strides[i]);
  return digest;
}

// The lists hold one item for each slot, except for `keys`. A gradient's address plays no part.
extern "C" __attribute__((visibility("default"))) void digest(const Interface* interface, i64 count,
                                                              Object params, Object grads, Object states,
                                                              Object keys, i64 key_count, u64* digests) {
  const Interface& api = *interface;
  // A step leaves none of this in the cache, so the loop would wait for memory at every object.
  constexpr i64 kBatch = 16, kMostTensors = 16;
  Object objects[kBatch][kMostTensors];
  const i64 tensors = 2 + key_count;
  for (i64 first = 0; first < count && tensors <= kMostTensors; first += kBatch) {
    const i64 batch = lesser(kBatch, count - first);
    for (i64 slot = 0; slot < batch; ++slot) {
      const Object state = api.list_item(states, first + slot);
      const bool is_dict = read<Object>(state + api.type_offset) == api.dict_type;
      for (i64 n = 0; n < tensors; ++n) {
        objects[slot][n] = n < 2     ? api.list_item(n == 0 ? grads : params, first + slot)
                           : is_dict ? api.dict_item(state, api.list_item(keys, n - 2))
                                     : nullptr;
        __builtin_prefetch(objects[slot][n]);
      }
    }
    for (i64 slot = 0; slot < batch; ++slot) {
      for (i64 n = 0; n < tensors; ++n) {
        const Object object = objects[slot][n],
                     type = object ? read<Object>(object + api.type_offset) : nullptr;
        if (type != api.tensor_type && type != api.parameter_type) continue;
        const char* implementation = read<const char*>(object + api.handle_offset);
        for (int line = 0; line < 4; ++line) __builtin_prefetch(implementation + 64 * line);
      }
    }
    for (i64 slot = 0; slot < batch; ++slot) {
      u64 digest = 1;
      for (i64 n = 0; n < tensors; ++n) digest = with_tensor(api, digest, objects[slot][n], n > 0);
      digests[first + slot] = digest;
    }
  }
}

}  // namespace halfstep
