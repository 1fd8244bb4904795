// Gives torch's CUDA operations their values. Each first runs as on a GPU, with all its checks, allocations
// and waits, but with kernels that do nothing. Its stream then runs the CPU's form on the same bytes.
// This lies below autograd and every Python mode, so it serves all threads, and nothing above can tell.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>

#include <regex>

#include "runtime.h"

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

namespace {

// They launch no kernel.
const std::regex AS_THEY_ARE("empty.*|set_|resize_|record_stream|is_set_to|_local_scalar_dense");
// The host reads what their kernels write, so only their CPU forms run. Tags name more of them.
const std::regex HOST_READS("_?linalg_(svd|eig|qr|cholesky|inv|solve|lu|householder).*|geqrf");
// On a GPU they mix 16 and 32 bits in ways that the CPU's forms refuse.
const std::regex MIXED("native_(layer|group)_norm.*|native_batch_norm_backward|_(log_)?softmax.*");

template <typename Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor()) found.push_back(value.toTensor());
    if (value.isList())
      for (const Tensor& each : tensors_in(value.toListRef())) found.push_back(each);
  }
  return found;
}

// Like a kernel's pointer, it keeps no memory alive. A number from the CPU is fixed at the launch.
Tensor on_cpu(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  Tensor alias = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                               tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Stack on_cpu(const Stack& arguments) {
  Stack moved;
  for (const IValue& value : arguments)
    moved.push_back(value.isDevice()      ? IValue(c10::Device(at::kCPU))
                    : value.isGenerator() ? IValue()
                                          : map_tensors(value, [](const Tensor& each) { return on_cpu(each); }));
  return moved;
}

void widen(const c10::FunctionSchema& schema, Stack& arguments) {
  for (size_t at = 0; at < arguments.size(); at++) {
    const std::string& name = schema.arguments()[at].name();
    if (name == "half_to_float") arguments[at] = false;
    if (name == "input_dtype" && arguments[at].toScalarType() != at::kDouble) arguments[at] = at::kFloat;
    arguments[at] = map_tensors(arguments[at], [](const Tensor& t) { return t.itemsize() == 2 ? t.to(at::kFloat) : t; });
  }
}

struct Setting {
  bool &flag, before;
  Setting(bool& flag, bool value) : flag(flag), before(std::exchange(flag, value)) {}
  ~Setting() { flag = before; }
};

// What runs here is the device's business, which autograd, autocast and Python must not see.
const c10::DispatchKeySet UNSEEN =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks;

class WithValues : public c10::OperatorKernel {
 public:
  WithValues(const c10::OperatorHandle& op, const std::string& name)
      : on_gpu_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        copies_(name == "copy_" || name == "_foreach_copy_"),
        is_mixed_(std::regex_match(name, MIXED)),
        is_random_(op.hasTag(at::Tag::nondeterministic_seeded)),
        // Indexing has the tag for the sake of masks, which it leaves to `nonzero`.
        host_reads_(std::regex_match(name, HOST_READS) || op.hasTag(at::Tag::data_dependent_output) ||
                    (op.hasTag(at::Tag::dynamic_output_shape) && name != "index")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (awaits_values && !host_reads_) return on_gpu_.callBoxed(op, keys, stack);
    const Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
    const std::vector<Tensor> given = tensors_in(arguments);
    if (copies_ && std::any_of(given.begin(), given.end(), std::mem_fn(&Tensor::is_cpu)))
      return on_gpu_.callBoxed(op, keys, stack);  // it comes down to cudaMemcpyAsync, which works
    if (host_reads_) return run_on_host(op, arguments, stack);
    {
      Setting inside(awaits_values, true);
      on_gpu_.callBoxed(op, keys, stack);
    }
    queue_values(op, arguments, given, tensors_in(torch::jit::last(*stack, op.schema().returns().size())));
  }

 private:
  static c10::cuda::CUDAStream stream_of(const std::vector<Tensor>& tensors) {
    auto found = std::find_if(tensors.begin(), tensors.end(), [](auto& t) { return t.defined() && t.is_cuda(); });
    return c10::cuda::getCurrentCUDAStream(found == tensors.end() ? -1 : found->get_device());
  }

  void queue_values(const c10::OperatorHandle& op, const Stack& arguments, const std::vector<Tensor>& given,
                    const std::vector<Tensor>& results) {
    c10::impl::ExcludeDispatchKeyGuard unseen(UNSEEN);
    std::vector<Tensor> targets;
    for (const Tensor& result : results) {
      bool is_given = std::any_of(given.begin(), given.end(), [&](auto& each) { return each.is_same(result); });
      targets.push_back(result.defined() && !is_given && result.numel() ? on_cpu(result) : Tensor());
    }
    Work work = [this, op, targets, aliases = on_cpu(arguments)] {
      c10::impl::ExcludeDispatchKeyGuard unseen(UNSEEN);
      Stack stack = aliases;
      if (is_mixed_) widen(op.schema(), stack);
      op.callBoxed(stack);
      std::vector<Tensor> values = tensors_in(stack);
      for (size_t at = 0; at < targets.size(); at++)
        if (targets[at].defined() && values[at].defined() && values[at].numel()) targets[at].copy_(values[at]);
    };
    auto stream = stream_of(results.empty() ? given : results);
    c10::cuda::CUDAGuard device(stream.device());
    C10_CUDA_CHECK(enqueue(stream, work));
    // It draws from the CPU's generator, so the host must not draw meanwhile.
    if (is_random_ && !stand_in_is_capturing(stream)) C10_CUDA_CHECK(cudaStreamSynchronize(stream));
  }

  void run_on_host(const c10::OperatorHandle& op, const Stack& arguments, Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard unseen(UNSEEN);
    Setting outside(awaits_values, false);
    auto stream = stream_of(tensors_in(arguments));
    stream.synchronize();
    Stack results = on_cpu(arguments);
    std::vector<Tensor> given = tensors_in(arguments), aliases = tensors_in(results);
    op.callBoxed(results);
    torch::jit::drop(*stack, arguments.size());
    for (const IValue& result : results)
      stack->push_back(map_tensors(result, [&](const Tensor& value) {
        for (size_t at = 0; at < given.size(); at++)
          if (aliases[at].is_same(value)) return given[at];
        return value.to(value.options().device(stream.device()));
      }));
  }

  c10::SafeKernelFunction on_gpu_;
  bool copies_, is_mixed_, is_random_, host_reads_;
};

bool is_view(const c10::OperatorHandle& op) {
  for (const auto& result : op.schema().returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return true;
  return op.hasTag(at::Tag::inplace_view);
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void stand_in_give_values() {
  Silence silence;  // torch warns of kernels that are replaced
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(full);
    if (!op || full.getNamespace() != "aten") continue;
    std::string name = full.name.substr(strlen("aten::"));
    bool launches = op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) || (name == "copy_" && full.overload_name == "");
    if (!launches || is_view(*op) || std::regex_match(name, AS_THEY_ARE)) continue;
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<WithValues>(*op, name));
    new auto(dispatcher.registerImpl(full, c10::DispatchKey::CUDA, kernel, std::nullopt, nullptr, "stand-in"));
  }
}
