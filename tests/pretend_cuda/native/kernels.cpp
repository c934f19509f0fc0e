// Registers a CUDA kernel for each op that has a CPU one. It applies CUDA's rules, then runs the CPU's kernel.
//
// The other files are headers so that PyTorch's own, which take most of the build's time, are compiled once.

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "rules.h"
#include "staging.h"

namespace pretend_cuda {
namespace {

using torch::jit::Stack;

// The values of `torch.cuda.set_sync_debug_mode`.
enum SyncDebugMode { kSilent, kWarn, kError };
std::atomic<int> sync_debug_mode = kSilent;

std::mutex launches_mutex;
std::map<std::string, long> launches;

void report_wait() {
  const char* message = "called a synchronizing CUDA operation";
  TORCH_CHECK(sync_debug_mode != kError, message);
  if (sync_debug_mode == kWarn) {
    TORCH_WARN(message);
  }
}

void count_launch(const std::string& name) {
  std::lock_guard lock(launches_mutex);
  ++launches[name];
}

// Kernels for tensors on the host.

void call_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// (input, dim, half_to_float). Only CUDA's softmax can read fp16 and write fp32, which its autocast asks for.
void call_cpu_softmax(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& input = torch::jit::peek(*stack, 0, 3);
  c10::IValue& half_to_float = torch::jit::peek(*stack, 2, 3);
  if (half_to_float.toBool()) {
    input = input.toTensor().to(at::kFloat);
    half_to_float = false;
  }
  call_cpu(op, stack);
}

// (grad_output, output, dim, input_dtype)
void call_cpu_softmax_backward(const c10::OperatorHandle& op, Stack* stack) {
  at::ScalarType input_dtype = stack->back().toScalarType();
  stack->back() = torch::jit::peek(*stack, 0, 4).toTensor().scalar_type();
  call_cpu(op, stack);
  stack->back() = stack->back().toTensor().to(input_dtype);
}

// Kernels for tensors on the device.

Call call_on(const c10::OperatorHandle& op, const Stack& stack) {
  return {op, torch::jit::last(stack, op.schema().arguments().size())};
}

template <auto host_kernel>
void launch(const c10::OperatorHandle& op, Stack* stack) {
  Call call = call_on(op, *stack);
  check_devices(call);
  if (waits(call)) {
    report_wait();
  }
  if (launches_kernel(call)) {
    count_launch(call.name());
  }

  Staging staging;
  size_t first = stack->size() - call.values.size();
  for (size_t i = 0; i < call.values.size(); ++i) {
    c10::IValue& value = (*stack)[first + i];
    if (value.isNone() && call.arguments()[i].name() == "generator") {
      value = default_generator;
    }
    value = staging.to_host(value);
  }
  {
    // The CPU's autocast must not reach the ops that a kernel is made of.
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    host_kernel(op, stack);
  }
  staging.update_operands();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = staging.to_device((*stack)[i]);
  }
}

void launch_foreach(const c10::OperatorHandle& op, Stack* stack) {
  if (fits_one_foreach_kernel(call_on(op, *stack))) {
    launch<call_cpu>(op, stack);
  } else {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  }
}

bool is_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias != nullptr && !alias->isWrite();
}

template <auto kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

// An op with no kernel here is either made of other ops, or raises that CUDA lacks it.
std::optional<torch::CppFunction> kernel_for(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name.starts_with("aten::_foreach_") && op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)) {
    return boxed<launch_foreach>();
  }
  // These have one entry for all devices, which then looks for code that a CPU build lacks.
  if (name == "aten::copy_" || name == "aten::convolution" || name == "aten::convolution_backward") {
    return boxed<launch<call_cpu>>();
  }
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name.find("_for_cpu") != std::string::npos) {
    return std::nullopt;
  }
  // Neither touches memory itself. Dropout takes no generator, so on the host it would draw from the CPU's.
  if (is_view(op.schema()) || name == "aten::native_dropout") {
    return boxed<call_cpu>();
  }
  if (op.schema().overload_name().empty()) {
    if (name == "aten::_softmax" || name == "aten::_log_softmax") {
      return boxed<launch<call_cpu_softmax>>();
    }
    if (name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data") {
      return boxed<launch<call_cpu_softmax_backward>>();
    }
  }
  return boxed<launch<call_cpu>>();
}

}  // namespace

// What Python calls, through ctypes.
extern "C" {

void pretend_cuda_register_kernels() {
  // Never destroyed, since that would take the kernels away.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      continue;
    }
    if (std::optional<torch::CppFunction> kernel = kernel_for(*op)) {
      library->impl(c10::toString(name).c_str(), std::move(*kernel));
    }
  }
}

void pretend_cuda_set_default_generator(c10::GeneratorImpl* generator) {
  default_generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void pretend_cuda_resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DataPtr memory = allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) {
    allocator.copy_data(memory.get(), storage->data(), kept);
  }
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(bytes);
}

// Autograd's thread frees a pass's Python objects after `backward` has returned, and aborts the process if Python is
// shutting down by then. It takes passes in order, so it is done with them once it has run one that holds none.
void pretend_cuda_wait_for_autograd() {
  std::thread([] {
    try {
      at::empty({}, kDevice).requires_grad_().clone().backward();
    } catch (const c10::Error&) {  // A forked process has no such thread.
    }
  }).join();
}

int pretend_cuda_get_sync_debug_mode() {
  return sync_debug_mode;
}

void pretend_cuda_set_sync_debug_mode(int mode) {
  sync_debug_mode = mode;
}

// A line of "name count" for each op so far. The text lasts until this thread's next call.
const char* pretend_cuda_launches() {
  thread_local std::string report;
  std::lock_guard lock(launches_mutex);
  report.clear();
  for (const auto& [name, count] : launches) {
    report += c10::str(name, " ", count, "\n");
  }
  return report.c_str();
}

}  // extern "C"
}  // namespace pretend_cuda
