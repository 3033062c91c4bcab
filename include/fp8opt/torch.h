// FP8Optimizer for a libtorch model. It is a header alone: link fp8opt::fp8opt and your own libtorch.
#pragma once

#include <ATen/Parallel.h>
#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "fp8opt/communicator.h"
#include "fp8opt/detail/torch/buffers.h"
#include "fp8opt/detail/torch/stream.h"
#include "fp8opt/detail/torch/tensors.h"
#include "fp8opt/detail/torch/threads.h"
#include "fp8opt/detail/torch/wrapped.h"
#include "fp8opt/fp8opt.h"

namespace fp8opt {

using NamedTensors = torch::OrderedDict<std::string, torch::Tensor>;

struct TorchOptions {
  // Makes your own optimizer over the fp32 masters, in place of config.optimizer. The masters get their
  // memory after this call, and keep it for as long as the TorchOptimizer lives.
  std::function<std::shared_ptr<torch::optim::Optimizer>(const NamedTensors& masters)> optimizer{};

  // May set a parameter's name, group, expert, place or save_frozen.
  std::function<void(Parameter& parameter)> describe{};

  // For ranks and threads. The backend, the device and the stream are those of the parameters.
  Context context{};

  // What checkpoints call your own optimizer. The default is its class's name.
  std::string optimizer_name{};
};

// The parameters are f32, f16 or bf16, and stay where they are: move the model before making its optimizer.
class TorchOptimizer : private FP8Optimizer {
 public:
  TorchOptimizer(const torch::nn::Module& model, const Config& config, const TorchOptions& options = {})
      : TorchOptimizer(model.named_parameters(), config, options, model.named_buffers()) {}

  TorchOptimizer(const NamedTensors& parameters, const Config& config, const TorchOptions& options = {},
                 const NamedTensors& buffers = NamedTensors())
      : TorchOptimizer(detail::TorchParameters(parameters, options.describe), detail::TorchBuffers(buffers),
                       config, options) {}

  // Multiplies the loss by the loss scale, and divides it by config.batch.accumulation_steps. Call it that
  // many times before a step.
  void backward(const torch::Tensor& loss) const {
    torch::Tensor factor;
    stream_.run([&] {
      const auto on_device = torch::dtype(torch::kFloat32).device(parameters_.device());
      factor = torch::from_blob(const_cast<float*>(loss_scale_pointer()), {}, on_device);
    });
    const auto micro_batches = static_cast<double>(config().batch.accumulation_steps.value_or(1));
    (loss.to(torch::kFloat32) * (factor / micro_batches)).backward();
  }

  void step() {
    measure();
    apply();
  }

  void measure() {
    stream_.run([&] {
      parameters_.follow_gradients(*this);
      FP8Optimizer::measure();
    });
  }

  void apply() {
    stream_.run([&] { FP8Optimizer::apply(); });
    parameters_.release_gradients();
    parameters_.mark_written();
  }

  void skip() {
    stream_.run([&] { FP8Optimizer::skip(); });
    parameters_.release_gradients();
  }

  // Makes the gradients undefined, which frees them.
  void zero_grad() const { parameters_.drop_gradients(); }

  void refresh_masters() {
    parameters_.require_in_place();
    stream_.run([&] { FP8Optimizer::refresh_masters(); });
  }

  // These two include the buffers.
  void save(const std::string& path, SaveOptions options = {}) {
    parameters_.require_in_place();
    buffers_.require_unchanged();
    stream_.run([&] {
      options.rank_data = buffers_.pack(options.rank_data);
      FP8Optimizer::save(path, options);
    });
  }

  LoadReport load(const std::string& path, const LoadOptions& options = {}) {
    parameters_.require_in_place();
    buffers_.require_unchanged();
    LoadReport report;
    stream_.run([&] {
      report = FP8Optimizer::load(path, options);
      buffers_.unpack(report.rank_data, rank_);
    });
    parameters_.mark_written();
    return report;
  }

  // For ThroughputMeter.
  const FP8Optimizer& core() const { return *this; }

  using FP8Optimizer::config;
  using FP8Optimizer::counts;
  using FP8Optimizer::history;
  using FP8Optimizer::last_step;
  using FP8Optimizer::loss_scale;
  using FP8Optimizer::lr;
  using FP8Optimizer::measured;
  using FP8Optimizer::override_loss_scale;
  using FP8Optimizer::read_master;
  using FP8Optimizer::read_slot;
  using FP8Optimizer::set_loss_scale;
  using FP8Optimizer::set_lr;
  using FP8Optimizer::state_bytes;
  using FP8Optimizer::summary;
  using FP8Optimizer::times;
  using FP8Optimizer::wait_for_save;

 private:
  TorchOptimizer(detail::TorchParameters parameters, detail::TorchBuffers buffers, const Config& config,
                 const TorchOptions& options)
      : FP8Optimizer(start(parameters, buffers, config, options)),
        parameters_(std::move(parameters)),
        buffers_(std::move(buffers)),
        stream_(parameters_.device()) {
    const Context& context = options.context;
    if (const auto& world = context.world ? context.world : context.data_parallel) rank_ = world->rank();
  }

  static FP8Optimizer start(const detail::TorchParameters& parameters, const detail::TorchBuffers& buffers,
                            const Config& config, const TorchOptions& options) {
    Context context = options.context;
    if (context.threads == 0 && !context.run_on_threads) {
      context.threads = at::get_num_threads();
      context.run_on_threads = detail::run_on_torch_threads;
    }
    detail::TorchStream(parameters.device()).describe(context);
    std::vector<Parameter> described = parameters.described();
    buffers.add_stand_ins(described);
    if (!options.optimizer) return {described, config, context};
    return {
        described, config,
        detail::WrappedTorchOptimizer::make(parameters.trained(), options.optimizer, options.optimizer_name),
        context};
  }

  detail::TorchParameters parameters_;
  detail::TorchBuffers buffers_;
  detail::TorchStream stream_;
  std::size_t rank_ = 0;
};

}  // namespace fp8opt
