// Shows the device's tensors to a CPU kernel as CPU tensors over the same memory, and relabels its results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/InferenceMode.h>

#include "device.h"

namespace pretend_cuda {

// Lives for one call. Each object has one twin, so a kernel still sees which of its operands are the same or overlap.
class Staging {
 public:
  c10::IValue to_host(const c10::IValue& value) {
    if (value.isDevice()) {
      return c10::Device(c10::kCPU);
    }
    if (value.isStorage()) {
      return host_storage(value.toStorage());
    }
    if (value.isGenerator()) {
      return host_generator(value.toGenerator());
    }
    return map_tensors(value, [this](const at::Tensor& tensor) { return host_tensor(tensor); });
  }

  c10::IValue to_device(const c10::IValue& result) {
    return map_tensors(result, [this](const at::Tensor& tensor) { return device_tensor(tensor); });
  }

  // A kernel may have resized an operand, or given it another storage.
  void update_operands() {
    for (auto& [device, host] : storages_) {
      if (device.data() != host.data()) {
        device.set_data_ptr_noswap(device_memory(host));
        device.set_nbytes(host.nbytes());
      }
    }
    for (auto& [device, host] : tensors_) {
      c10::Storage storage = device_storage(host.storage());
      if (!device.storage().is_alias_of(storage)) {
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      if (!same_layout(device, host)) {
        copy_layout(host, device);
      }
    }
  }

 private:
  template <class T>
  struct Twins {
    T device;
    T host;
  };

  std::vector<Twins<c10::Storage>> storages_;
  std::vector<Twins<at::Tensor>> tensors_;
  std::vector<at::Tensor> host_operands_;

  at::Tensor host_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      return tensor;
    }
    if (!tensor.is_cuda()) {
      host_operands_.push_back(tensor);
      return tensor;
    }
    for (const auto& twins : tensors_) {
      if (twins.device.is_same(tensor)) {
        return twins.host;
      }
    }
    c10::InferenceMode same_kind(tensor.is_inference());
    at::Tensor host = tensor_over(host_storage(tensor.storage()), tensor, c10::DispatchKey::CPU);
    if (!tensor.is_inference()) {
      // An in-place foreach op leaves it to its kernel to advance the version.
      host.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());
    }
    tensors_.push_back({tensor, host});
    return host;
  }

  at::Tensor device_tensor(const at::Tensor& result) {
    if (!result.defined()) {
      return result;
    }
    for (const auto& twins : tensors_) {
      if (twins.host.is_same(result)) {
        return twins.device;
      }
    }
    // `copy_` returns its destination, which may be on the host.
    for (const auto& operand : host_operands_) {
      if (operand.is_same(result)) {
        return result;
      }
    }
    return tensor_over(device_storage(result.storage()), result, c10::DispatchKey::CUDA);
  }

  c10::Storage host_storage(const c10::Storage& storage) {
    TORCH_CHECK(storage.device().is_cuda(), "Expected a storage on ", kDevice, ", but found one on ", storage.device());
    for (const auto& twins : storages_) {
      if (twins.device.is_alias_of(storage)) {
        return twins.host;
      }
    }
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), c10::kCPU);
    c10::Storage host({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), storage.resizable());
    storages_.push_back({storage, host});
    return host;
  }

  c10::Storage device_storage(const c10::Storage& host) {
    for (const auto& twins : storages_) {
      if (twins.host.is_alias_of(host)) {
        return twins.device;
      }
    }
    c10::Storage device({}, host.nbytes(), device_memory(host), &allocator, /*resizable=*/true);
    storages_.push_back({device, host});
    return device;
  }

  // The pointer keeps the host's storage alive.
  static c10::DataPtr device_memory(const c10::Storage& host) {
    auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    return c10::DataPtr(host.mutable_data(), new c10::Storage(host), release, kDevice);
  }

  static at::Generator host_generator(const at::Generator& generator) {
    auto type = generator.device().type();
    TORCH_CHECK(type == c10::kCUDA, "Expected a 'cuda' device type for generator but found '", type, "'");
    return generator.get<Generator>()->host;
  }

  static at::Tensor tensor_over(c10::Storage storage, const at::Tensor& model, c10::DispatchKey backend) {
    at::Tensor tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend), model.dtype());
    copy_layout(model, tensor);
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
  }

  static bool same_layout(const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
  }

  static void copy_layout(const at::Tensor& from, const at::Tensor& to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }

  template <class Function>
  static c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
    if (value.isTensor()) {
      return function(value.toTensor());
    }
    if (!value.isTensorList() && !value.isOptionalTensorList()) {
      return value;
    }
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      list.set(i, map_tensors(list.get(i), function));
    }
    return list;
  }
};

}  // namespace pretend_cuda
