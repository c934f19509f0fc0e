// How CUDA treats a call: which operands may be on the host, and whether the host waits for the device.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

namespace pretend_cuda {

// An op, and its arguments as the caller gave them.
struct Call {
  const c10::OperatorHandle& op;
  c10::ArrayRef<c10::IValue> values;

  const std::string& name() const { return op.schema().name(); }
  const std::vector<c10::Argument>& arguments() const { return op.schema().arguments(); }
  const c10::IValue& operator[](const char* argument) const {
    return values[op.schema().argumentIndexWithName(argument).value()];
  }
};

inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    return {value.toTensor()};
  }
  std::vector<at::Tensor> tensors;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor() && item.toTensor().defined()) {
        tensors.push_back(item.toTensor());
      }
    }
  }
  return tensors;
}

inline bool is_indexing(const Call& call) {
  return call.name() == "aten::index" || call.name() == "aten::_index_put_impl_";
}

inline bool may_be_on_host(const Call& call, const c10::Argument& argument, const at::Tensor& tensor) {
  if (call.name() == "aten::copy_") {
    return true;
  }
  if (is_indexing(call) && argument.name() == "indices") {
    return true;
  }
  if (call.name().starts_with("aten::_foreach_") && argument.name() == "scalars") {
    return true;
  }
  // A kernel takes a single value from the host as it takes a Python number.
  bool is_written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
  bool is_in_list = argument.type()->kind() == c10::ListType::Kind;
  return tensor.dim() == 0 && !is_written && !is_in_list;
}

inline void check_devices(const Call& call) {
  for (size_t i = 0; i < call.values.size(); ++i) {
    const c10::Argument& argument = call.arguments()[i];
    if (call.values[i].isDevice()) {
      TORCH_CHECK(call.values[i].toDevice().index() <= 0, "CUDA error: invalid device ordinal");
    }
    for (const at::Tensor& tensor : tensors_in(call.values[i])) {
      TORCH_CHECK(
          tensor.is_cuda() || may_be_on_host(call, argument, tensor),
          "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and ",
          tensor.device(), "! (when checking argument ", argument.name(), " of ", call.name(), ")");
    }
  }
}

// One kernel covers a foreach op's lists if they are all on the device, in one dtype. Only a copy may convert.
inline bool fits_one_foreach_kernel(const Call& call) {
  std::set<at::ScalarType> dtypes;
  for (const c10::IValue& value : call.values) {
    if (!value.isTensorList()) {
      continue;
    }
    for (const at::Tensor& tensor : tensors_in(value)) {
      if (!tensor.is_cuda()) {
        return false;
      }
      dtypes.insert(tensor.scalar_type());
    }
  }
  return dtypes.size() == 1 || call.name() == "aten::_foreach_copy_";
}

inline bool indexing_waits(const Call& call) {
  std::vector<at::Tensor> indices = tensors_in(call["indices"]);
  // `x[mask] = 0` is a masked fill, which need not know how many values the mask selects.
  bool is_fill = call.name() == "aten::_index_put_impl_" && call["values"].toTensor().is_cpu() &&
                 !call["accumulate"].toBool() && indices.size() == 1;
  for (const at::Tensor& index : indices) {
    bool is_mask = index.scalar_type() == at::kBool;
    if (index.is_cpu() || (is_mask && !is_fill)) {
      return true;
    }
  }
  return false;
}

inline bool waits(const Call& call) {
  if (call.name() == "aten::copy_") {
    const at::Tensor& source = call["src"].toTensor();
    bool crosses = source.is_cuda() != call["self"].toTensor().is_cuda();
    return crosses && source.numel() > 0 && !call["non_blocking"].toBool();
  }
  if (is_indexing(call)) {
    return indexing_waits(call);
  }
  if (call.name() == "aten::repeat_interleave") {
    return call["output_size"].isNone();
  }
  if (call.name() == "aten::masked_fill_") {
    // Its kernel takes the value as a number.
    return call["value"].isTensor() && call["value"].toTensor().is_cuda();
  }
  // The host needs the result, as with `item`, or its size, as with `nonzero`.
  return call.op.hasTag(at::Tag::data_dependent_output) || call.op.hasTag(at::Tag::dynamic_output_shape);
}

inline bool launches_kernel(const Call& call) {
  for (const char* bookkeeping : {"aten::empty", "aten::empty_strided", "aten::resize_", "aten::set_",
                                  "aten::is_set_to", "aten::_local_scalar_dense"}) {
    if (call.name() == bookkeeping) {
      return false;
    }
  }
  return true;
}

}  // namespace pretend_cuda
