// FP8Optimizer for a libtorch model. It is a header alone: link fp8opt::fp8opt and your own libtorch.
#pragma once

#include <ATen/Parallel.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fp8opt/communicator.h"
#include "fp8opt/detail/torch/buffers.h"
#include "fp8opt/detail/torch/hooks.h"
#include "fp8opt/detail/torch/products.h"
#include "fp8opt/detail/torch/stream.h"
#include "fp8opt/detail/torch/tensors.h"
#include "fp8opt/detail/torch/threads.h"
#include "fp8opt/detail/torch/wrapped.h"
#include "fp8opt/fp8opt.h"

namespace fp8opt {

using NamedTensors = torch::OrderedDict<std::string, torch::Tensor>;

struct TorchOptions {
  // Makes your own optimizer over the fp32 masters, in place of config.optimizer. Its step may need no
  // closure, and it has to optimize every master once. The masters get their memory after this call. That of
  // an f32 weight is the weight's own, and moves with it. Those in a group that has an optimizer of its own
  // are then taken out of yours.
  //
  // The configured schedule and set_lr multiply its rates, relative to that of its first group. Its state is
  // saved as libtorch serializes it, for the same number of ranks. Its saved options win on a load, except
  // that keep_settings and a new stage scale its rates to that of the new first group. It works with held
  // gradients, but not with released ones.
  std::function<std::shared_ptr<torch::optim::Optimizer>(const NamedTensors& masters)> optimizer{};

  // May set a parameter's name, group, expert, place or save_frozen. Give an expert its index in the whole
  // model, and take any local one out of its name.
  std::function<void(Parameter& parameter)> describe{};

  // For ranks and threads. The backend and the device are the parameters', and the stream is libtorch's.
  // Gradients travel as fp32, or in held_dtype if they are held, unless communication_dtype is set.
  //
  // Muon's products are ATen's unless these are set, in bf16 on a GPU and with AVX-512 BF16. Autocast and
  // TF32 do not reach them, for which oneDNN may be switched off during an fp32 product, for other threads
  // too. Their bits may depend on ATen's number of threads. Take one step before capturing one, so that
  // libtorch has made its cuBLAS handle.
  Context context{};

  // What checkpoints call your own optimizer. The default is its class's name.
  std::string optimizer_name{};
};

// Its calls are those of FP8Optimizer. The parameters are contiguous f32, f16 or bf16 tensors on one device,
// and keep their type, shape and device: convert the model before making its optimizer. Those without
// requires_grad then are frozen. To thaw one, make a new optimizer and load. Buffers are saved for each rank,
// and one that is missing or has changed its type or shape refuses a load.
//
// **Weights that libtorch writes**, or moves to other memory, are taken up. It does not count a write through
// data(), data_ptr() or an alias, so follow that with torch::autograd::impl::bump_version or
// refresh_masters(). After a write that is not finite, steps and saves throw on that rank until you write
// finite values or load. Call core() after a write between the replays of a graph.
//
// **Held and released gradients** are taken as autograd makes them, so a parameter's grad() stays undefined.
// One that you assign is taken by the next backward pass or step. With ranks, use backward() here, which
// tells where a micro-batch ends. Autograd refuses a pass that needs a released weight again. libtorch keeps
// one hook after a gradient's accumulation, so the constructor refuses another's, and a second TorchOptimizer
// takes over from the first.
//
// **On a GPU**, every call is ordered with the stream that is current then, and joins its capture. Call
// setters and getters on the stream of the replays, or on one that has waited for it. The optimizer has a
// stream from libtorch's pool, which no other thread may use during a capture.
class TorchOptimizer : private FP8Optimizer {
 public:
  TorchOptimizer(const torch::nn::Module& model, const Config& config, const TorchOptions& options = {})
      : TorchOptimizer(model.named_parameters(), config, options, model.named_buffers()) {}

  TorchOptimizer(const NamedTensors& parameters, const Config& config, const TorchOptions& options = {},
                 const NamedTensors& buffers = NamedTensors())
      : TorchOptimizer(detail::TorchParameters(parameters, options.describe), detail::TorchBuffers(buffers),
                       config, options) {}

  // NOLINTBEGIN(bugprone-use-after-move): the base takes only its own part
  TorchOptimizer(TorchOptimizer&& other) noexcept
      : FP8Optimizer(std::move(other)),
        parameters_(std::move(other.parameters_)),
        buffers_(std::move(other.buffers_)),
        stream_(other.stream_),
        rank_(other.rank_),
        hooks_(std::move(other.hooks_)) {
    aim_hooks();
  }

  TorchOptimizer& operator=(TorchOptimizer&& other) noexcept {
    FP8Optimizer::operator=(std::move(other));
    parameters_ = std::move(other.parameters_);
    buffers_ = std::move(other.buffers_);
    stream_ = other.stream_;
    rank_ = other.rank_;
    hooks_ = std::move(other.hooks_);
    aim_hooks();
    return *this;
  }
  // NOLINTEND(bugprone-use-after-move)

  // Multiplies the loss by the loss scale, and divides it by config.batch.accumulation_steps. Call it that
  // many times before a step.
  void backward(const torch::Tensor& loss) const {
    const torch::Tensor factor = stream_.run([&] {
      const auto on_device = torch::dtype(torch::kFloat32).device(parameters_.device());
      return torch::from_blob(const_cast<float*>(loss_scale_pointer()), {}, on_device);
    });
    const auto micro_batches = static_cast<double>(config().batch.accumulation_steps.value_or(1));
    (loss.to(torch::kFloat32) * (factor / micro_batches)).backward();
    // With ranks, a micro-batch cannot leave while a gradient may still come.
    if (config().gradients == GradientMode::held) {
      stream_.run([&] { parameters_.end_pass(writable(), stream_.is_capturing()); });
    }
  }

  // For the report of the coming step. A tensor has one element, and is not waited for.
  void report_loss(float loss) {
    stream_.run([&] { FP8Optimizer::report_loss(loss); });
  }
  void report_loss(const torch::Tensor& loss) {
    if (!loss.defined() || loss.numel() != 1) {
      throw ArgumentError("report_loss takes a tensor of one element, not " +
                          (loss.defined() ? "one of " + detail::sizes_text(loss) : "an undefined one"));
    }
    if (loss.is_cpu()) return report_loss(loss.item<float>());
    stream_.run([&] {
      const torch::Tensor value = loss.detach().to(parameters_.device(), torch::kFloat32);
      FP8Optimizer::report_loss(static_cast<const float*>(value.data_ptr()));
    });
  }

  void step() {
    if (config().gradients != GradientMode::released) {
      measure();
      return apply();
    }
    stream_.run([&] {
      follow_weights();
      end_passes();
      FP8Optimizer::step();
    });
    parameters_.forget_passes();
  }

  void measure() {
    stream_.run([&] {
      follow_weights();
      if (!hooks_) parameters_.follow_gradients(*this, stream_.is_capturing());
      if (config().gradients == GradientMode::held) end_passes();
      FP8Optimizer::measure();
    });
  }

  void apply() {
    stream_.run([&] {
      follow_weights();
      FP8Optimizer::apply();
    });
    parameters_.release_gradients();
    parameters_.forget_passes();
    parameters_.mark_written();
  }

  void skip() {
    stream_.run([&] {
      follow_weights();
      FP8Optimizer::skip();
    });
    parameters_.release_gradients();
    parameters_.forget_passes();
  }

  // Makes the gradients undefined, which frees them, and drops those that are held.
  void zero_grad() const {
    if (hooks_) stream_.run([&] { writable().zero_grad(); });
    parameters_.forget_passes();
    parameters_.drop_gradients();
  }

  // For writes that libtorch does not count. Every master loses its extra precision.
  void refresh_masters() {
    stream_.run([&] {
      follow_finite_weights();  // the call below refuses the others, on every rank
      FP8Optimizer::refresh_masters();
    });
  }

  // These two include the buffers.
  void save(const std::string& path, SaveOptions options = {}) {
    buffers_.require_unchanged();
    stream_.run([&] {
      follow_weights();
      options.rank_data = buffers_.pack(options.rank_data);
      FP8Optimizer::save(path, options);
    });
  }

  LoadReport load(const std::string& path, const LoadOptions& options = {}) {
    buffers_.require_unchanged();
    LoadReport report;
    stream_.run([&] {
      follow_finite_weights();
      report = FP8Optimizer::load(path, options);
      buffers_.unpack(report.rank_data, rank_);
    });
    parameters_.mark_written();
    return report;
  }

  // For ThroughputMeter. What it reads comes after all that the current stream holds now, such as a replay.
  const FP8Optimizer& core() const {
    stream_.run([&] { follow_finite_weights(); });
    return *this;
  }

  void set_lr(double lr) {
    stream_.run([&] { FP8Optimizer::set_lr(lr); });
  }
  void set_lr(const std::string& group, double lr) {
    stream_.run([&] { FP8Optimizer::set_lr(group, lr); });
  }
  void set_loss_scale(float scale) {
    stream_.run([&] { FP8Optimizer::set_loss_scale(scale); });
  }
  void override_loss_scale(std::optional<float> scale) {
    stream_.run([&] { FP8Optimizer::override_loss_scale(scale); });
  }
  void wait_for_save() {
    stream_.run([&] { FP8Optimizer::wait_for_save(); });
  }

  // These wait for their results, so they leave nothing to join.
  double lr(const std::string& group = "") const { return ordered().lr(group); }
  float loss_scale() const { return ordered().loss_scale(); }
  StepReport measured() const { return ordered().measured(); }
  StepReport last_step() const { return ordered().last_step(); }
  std::vector<StepReport> history() const { return ordered().history(); }
  StepCounts counts() const { return ordered().counts(); }
  ParameterCounts counts(const std::string& name, std::int64_t expert = -1) const {
    return ordered().counts(name, expert);
  }
  PhaseTimes times() const { return ordered().times(); }
  std::string summary() const { return ordered().summary(); }
  std::vector<float> read_master(const std::string& name, std::int64_t expert = -1) const {
    return core().read_master(name, expert);
  }
  std::vector<float> read_slot(const std::string& name, const std::string& slot,
                               std::int64_t expert = -1) const {
    return ordered().read_slot(name, slot, expert);
  }

  using FP8Optimizer::config;
  using FP8Optimizer::gradient_bytes;
  using FP8Optimizer::state_bytes;

 private:
  const FP8Optimizer& ordered() const {
    stream_.run([] {});
    return *this;
  }

  // To the caller, gradients belong to the model, and a master has changed as soon as its weight was written.
  FP8Optimizer& writable() const { return const_cast<TorchOptimizer&>(*this); }

  void follow_weights() const { parameters_.follow_weights(writable(), stream_.is_capturing()); }

  void end_passes() {
    hooks_->require_in_place();
    parameters_.end_passes(*this, stream_.is_capturing());
  }

  // In a hook, the current stream is the one on which the gradient was completed. It waits for our work, so
  // the gradient may be freed at once.
  void aim_hooks() noexcept {
    if (!hooks_) return;
    hooks_->send_to([this](std::size_t index) {
      stream_.run([&] { parameters_.give_gradient(*this, index, stream_.is_capturing()); });
    });
  }

  // For the calls that can mend a weight that is not finite. It stays due, so a step or a save refuses it.
  void follow_finite_weights() const {
    try {
      follow_weights();
    } catch (const detail::NonFiniteWeight&) {
      return;
    }
  }

  TorchOptimizer(detail::TorchParameters parameters, detail::TorchBuffers buffers, const Config& config,
                 const TorchOptions& options)
      : TorchOptimizer(detail::TorchStream(parameters.device()), parameters, buffers, config, options) {}

  TorchOptimizer(detail::TorchStream stream, detail::TorchParameters& parameters,
                 detail::TorchBuffers& buffers, const Config& config, const TorchOptions& options)
      : FP8Optimizer(stream.run([&] { return start(stream, parameters, buffers, config, options); })),
        parameters_(std::move(parameters)),
        buffers_(std::move(buffers)),
        stream_(stream) {
    const Context& context = options.context;
    if (const auto& world = context.world ? context.world : context.data_parallel) rank_ = world->rank();
    if (config.gradients == GradientMode::borrowed) {
      detail::TorchHooks::remove_any(parameters_.hooked());
    } else {
      hooks_ = std::make_unique<detail::TorchHooks>(parameters_.hooked());
      aim_hooks();
    }
  }

  static FP8Optimizer start(const detail::TorchStream& stream, const detail::TorchParameters& parameters,
                            const detail::TorchBuffers& buffers, const Config& config,
                            const TorchOptions& options) {
    Context context = options.context;
    if (context.threads == 0 && !context.run_on_threads) {
      context.threads = at::get_num_threads();
      context.run_on_threads = detail::run_on_torch_threads;
    }
    stream.describe(context);
    if (!context.products) context.products = std::make_shared<detail::TorchProducts>(stream.get());
    std::vector<Parameter> described = parameters.described();
    buffers.add_stand_ins(described);
    if (!options.optimizer) return {described, config, context};
    return {
        described, config,
        detail::WrappedTorchOptimizer::make(parameters.trained(), options.optimizer, options.optimizer_name),
        context};
  }

  mutable detail::TorchParameters parameters_;
  detail::TorchBuffers buffers_;
  detail::TorchStream stream_;
  std::size_t rank_ = 0;
  std::unique_ptr<detail::TorchHooks> hooks_;  // null while gradients are borrowed
};

}  // namespace fp8opt
