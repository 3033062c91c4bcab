// The optimizer of a training loop.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/checkpoint.h"
#include "fp8opt/config.h"
#include "fp8opt/context.h"
#include "fp8opt/detail/macros.h"
#include "fp8opt/optimizer.h"
#include "fp8opt/parameter.h"
#include "fp8opt/report.h"

namespace fp8opt {

namespace detail {
class Runtime;
}

// Owns the master weights, the optimizer's state and the loss scale, and borrows weights and gradients. One
// thread at a time may use it. It behaves the same in a program that is built with -Ofast.
//
// **On a GPU**, steps, take_grad, report_loss and the setters are queued on the stream, and can be captured
// in a CUDA graph. A captured setter keeps the value of that call, and one between replays takes effect in
// the next. The constructors, the getters, save, load and refresh_masters wait for the GPU, and are an
// ArgumentError during a capture. Every call restores the caller's current device, so call cudaSetDevice on
// each thread first. Only the sign and payload of a NaN that is stored or read as fp32 may differ from the
// CPU's.
//
// **With many ranks**, all of them call the constructor, step, measure, apply, skip, refresh_masters, save,
// wait_for_save and load together, and make the same changes to the rate and the loss scale. They all get the
// same report, and the same error if their settings, shapes or replicas disagree. GPUs throw the error of a
// step from the next call that waits, or else from the 32nd step after it, and the steps between do nothing.
// To catch such an error and save, make the waiting calls on every rank.
//
// **A process may fork** at any time, and the child may destroy what it inherits. In the child, an optimizer
// on the CPU works, with OpenMP in place of an inherited Context::run_on_threads. One with other ranks throws
// CommunicationError, and one on a GPU throws DeviceError. A background save stays with the parent. An object
// that another thread was using at the fork may only be destroyed.
class FP8OPT_API FP8Optimizer {
 public:
  // The parameters' memory has to outlive the optimizer. A model may have 1,000,000 tensors.
  FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config, const Context& context = {});

  // The rule replaces config.optimizer. A group may have one of its own.
  FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config, const Rule& rule,
               const Context& context = {});
  // The subclass replaces config.optimizer. A group may have one of its own.
  FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config,
               std::shared_ptr<Optimizer> optimizer, const Context& context = {});

  // These three construct as those above do, and then make a load, whose report is last_load().
  FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
               const Config& config, const Context& context = {});
  FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
               const Config& config, const Rule& rule, const Context& context = {});
  FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
               const Config& config, std::shared_ptr<Optimizer> optimizer, const Context& context = {});

  FP8Optimizer(FP8Optimizer&&) noexcept;
  FP8Optimizer& operator=(FP8Optimizer&&) noexcept;
  // Waits for a background save, and for other ranks for up to two minutes, but can only log an error. `exit`
  // destroys no local variable, so call wait_for_save() before it.
  ~FP8Optimizer();

  // measure(), then apply(). It also clears held gradients, and closes a step of released ones.
  void step();

  // Takes the norm and looks for overflow, committing nothing. apply() or skip() follows. The norm is finite
  // for any finite gradients.
  void measure();
  // What apply() would report.
  StepReport measured() const;
  // Multiplies the gradients by `min(1, gradient_clipping / (norm + 1e-6)) / loss_scale` and updates, or
  // skips the step if it overflowed. A skipped step changes no weight, moment or schedule. It throws
  // LossScaleError if the scale would have to fall below its minimum.
  void apply();
  // Records a veto. An overflow still lowers the loss scale.
  void skip();

  // The view holds until it is replaced. An empty one means no gradient, and the parameter then does not
  // decay, move or count a step. `expert` tells apart experts that share a name, here and below.
  void set_grad(const std::string& name, const TensorView& grad, std::int64_t expert = -1);
  // Zeroes the borrowed gradients and their block scales, or drops the held sums. In the middle of a step
  // whose gradients the library reduces, all ranks call it together, after the same number of micro-batches.
  void zero_grad();

  // Hands over a held or released gradient, during the backward pass and in any order. The memory is the
  // loop's again on return, or on a GPU for later work on the stream. Any format will do, and plain f32, bf16
  // and f16 are the quickest.
  //
  // Every dense parameter needs one call for each micro-batch, with an empty view if it has no gradient. An
  // expert may be left out, a frozen parameter's gradient is ignored, and a tied weight may get a held
  // gradient under each of its names. A mistake is an ArgumentError that keeps all that was taken: supply
  // what is missing and step again, or call zero_grad().
  //
  // Until the step ends, save, load, refresh_masters and the setters of the loss scale are refused, and so
  // are read_master and read_slot with sharded state. Do not read a weight between its released gradient and
  // step().
  //
  // Where the library reduces held gradients:
  // - Give the constructor the parameters in the order of the forward pass, since neighbours travel together.
  // - All ranks need the same number of micro-batches, unless batch.accumulation_steps is set, when a rank
  //   may stop short. An optimizer that has only experts needs that setting to take more than one.
  // - A missing gradient holds back those after it. Give an empty view for an idle expert, always if the loop
  //   has collectives of its own before step(), or ranks may wait for each other until the deadline.
  // - Run two steps before capturing a CUDA graph, because they agree on an order and allocate buckets.
  void take_grad(const std::string& name, const TensorView& grad, std::int64_t expert = -1);

  // Puts the loss into the report of the coming step. A later call for the same step replaces the value.
  void report_loss(float loss);
  // The same for a float in the backend's memory. It does not wait.
  void report_loss(const float* loss);

  // Multiply the loss by this before the backward pass.
  float loss_scale() const;
  // The same value in the backend's memory, for kernels to read without a wait.
  const float* loss_scale_pointer() const;
  // A dynamic scale goes on from this value.
  void set_loss_scale(float scale);
  // Holds the scale at a value until it is called with nullopt, when the scaler goes on where it was.
  void override_loss_scale(std::optional<float> scale);

  // The rate of the next step, with the schedule applied.
  double lr(const std::string& group = "") const;
  // Replaces the optimizer's configured rate, which scales the whole schedule. Named groups take their
  // configured ratio to it, whatever the second form has set.
  void set_lr(double lr);
  // Replaces one group's rate.
  void set_lr(const std::string& group, double lr);

  // Takes all the working weights, in any format, as the new masters, after the loop has changed them. Every
  // master loses its extra precision, and an average of the weights starts again.
  void refresh_masters();
  // Takes up these f32, f16 or bf16 weights, which the loop has written or moved to other memory. It reads
  // each one's name, expert, shape and weight. The moments stay, and a master keeps its extra precision
  // wherever it still rounds to the weight. In the `lean` and `compact` states a changed element may keep its
  // old remainder, which is at most half the weight's last place.
  //
  // Each rank calls it for itself. Replicas have to write the same values, unless the state is sharded, when
  // an element takes the value that its owner sees. Values that are not finite are refused, with the new
  // addresses followed and no master changed. It waits for a GPU to check them, except during a capture,
  // where a master ignores such a value and no weight may have moved.
  void take_weights(const std::vector<Parameter>& written);

  // The path is a directory that all ranks see. Whatever happens, it holds either the whole old checkpoint or
  // the whole new one. A second writer is refused, as is a save over a newer version's checkpoint, and no
  // file that the library did not write is ever deleted. Running out of memory is a DeviceError that changes
  // nothing.
  void save(const std::string& path, const SaveOptions& options = {});
  // Waits for a background save and throws its error, as the next save or load would.
  void wait_for_save();
  // Matches parameters by name and expert, and verifies everything first, so a refusal changes nothing. If a
  // read fails after that, step and save throw until a load of the whole state succeeds. If a trainer
  // replaces the checkpoint meanwhile, the load starts again, up to 16 times.
  //
  // Of a run directory it takes the newest checkpoint that is undamaged and finite. It takes an abandoned
  // one, or one without optimizer state, only if there is no other, unless only the weights are asked for. A
  // checkpoint that does not fit the model is an error, and no reason to go further back.
  //
  // The bits are the same after a change of backend, threads, data-parallel ranks, ZeRO stage or the
  // placement of experts. Another tensor-parallel split or another Config::state costs one rounding. A weight
  // may have been frozen or thawed, and two equal ones may have been tied. Each parameter needs the optimizer
  // that it was saved under. LoadOptions::keep_settings says which settings win.
  LoadReport load(const std::string& path, const LoadOptions& options = {});
  // The report of the last load, such as the one that a constructor made.
  const LoadReport& last_load() const;

  // This rank's part of the master, decoded. With sharded state, the replicas of a parameter call this
  // together.
  std::vector<float> read_master(const std::string& name, std::int64_t expert = -1) const;
  // The same for the optimizer's state. Adam has "m" and "v", Muon has "m", and Config::weight_average adds
  // "weight_average".
  std::vector<float> read_slot(const std::string& name, const std::string& slot,
                               std::int64_t expert = -1) const;

  // The report of the latest step, applied or skipped.
  StepReport last_step() const;
  // The last Config::history_length steps, oldest first.
  std::vector<StepReport> history() const;
  // The steps so far, those of a loaded checkpoint included.
  StepCounts counts() const;
  // With sharded state, the overflows are those in this rank's shard.
  ParameterCounts counts(const std::string& name, std::int64_t expert = -1) const;
  // On a GPU it leaves out take_grad.
  PhaseTimes times() const;

  // Masters and moments on this rank, with their scales.
  std::int64_t state_bytes() const;
  // The sums of held gradients on this rank, and the buckets that they have needed so far to travel in.
  std::int64_t gradient_bytes() const;
  // The settings in force, which after a load may be the checkpoint's.
  const Config& config() const;
  // A few lines for people to read.
  std::string summary() const;

 private:
  std::unique_ptr<detail::Runtime> runtime_;
};

}  // namespace fp8opt
