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

// Owns the master weights, the optimizer's state and the loss scale, and borrows weights and gradients.
// One thread at a time may use it. On a GPU, steps and setters are queued on the stream and getters wait.
class FP8OPT_API FP8Optimizer {
 public:
  FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config, const Context& context = {});

  // A rule or an Optimizer replaces config.optimizer. A group may have one of its own.
  FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config, const Rule& rule,
               const Context& context = {});
  FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config,
               std::shared_ptr<Optimizer> optimizer, const Context& context = {});

  // The same three, followed by a load whose report is last_load().
  FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
               const Config& config, const Context& context = {});
  FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
               const Config& config, const Rule& rule, const Context& context = {});
  FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
               const Config& config, std::shared_ptr<Optimizer> optimizer, const Context& context = {});

  FP8Optimizer(FP8Optimizer&&) noexcept;
  FP8Optimizer& operator=(FP8Optimizer&&) noexcept;
  ~FP8Optimizer();

  // measure(), then apply().
  void step();

  // Takes the norm and looks for overflow, committing nothing. apply() or skip() follows.
  void measure();
  // What apply() would report.
  StepReport measured() const;
  // Unscales, clips and updates, or skips the step if it overflowed.
  void apply();
  // Records a veto. An overflow still lowers the loss scale.
  void skip();

  // The view holds until it is replaced; an empty one means no gradient. `expert` tells apart experts that
  // share a name, here and below.
  void set_grad(const std::string& name, const TensorView& grad, std::int64_t expert = -1);
  void zero_grad();

  // For held and released gradients, during the backward pass and in any order. The memory is the loop's
  // again on return, or on a GPU for later work on the stream. An empty view says that there is no gradient.
  void take_grad(const std::string& name, const TensorView& grad, std::int64_t expert = -1);

  // Puts the loss into the report of the coming step. The second form takes a float in the backend's memory,
  // and does not wait. A later call for the same step replaces the value.
  void report_loss(float loss);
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
  void set_lr(const std::string& group, double lr);

  // Takes the working weights as the new masters, after the loop has changed them. Every rank calls it.
  void refresh_masters();
  // Takes up these f32, f16 or bf16 weights, which the loop has written or moved to other memory. It reads
  // each one's name, expert, shape and weight. A master keeps its extra precision wherever it still rounds to
  // the weight. Each rank calls it for itself. Values that are not finite are refused, with the new addresses
  // followed and no master changed.
  void take_weights(const std::vector<Parameter>& written);

  // Every rank calls these three together. The path is a directory that all ranks see; whatever happens, it
  // holds either the whole old checkpoint or the whole new one.
  void save(const std::string& path, const SaveOptions& options = {});
  // Waits for a background save and throws its error, as the next save or load would.
  void wait_for_save();
  // Verifies everything first, so a refusal changes nothing. Of a run directory it takes the newest good one.
  LoadReport load(const std::string& path, const LoadOptions& options = {});
  const LoadReport& last_load() const;

  // This rank's piece, decoded. Adam's slots are "m" and "v", and Muon's is "m". With sharded state, the
  // replicas of a parameter call these together.
  std::vector<float> read_master(const std::string& name, std::int64_t expert = -1) const;
  std::vector<float> read_slot(const std::string& name, const std::string& slot,
                               std::int64_t expert = -1) const;

  StepReport last_step() const;
  // The last Config::history_length steps, oldest first.
  std::vector<StepReport> history() const;
  StepCounts counts() const;
  ParameterCounts counts(const std::string& name, std::int64_t expert = -1) const;
  PhaseTimes times() const;

  // Masters and moments on this rank, with their scales.
  std::int64_t state_bytes() const;
  // The sums of held gradients on this rank, and the buckets that they have needed so far to travel in.
  std::int64_t gradient_bytes() const;
  const Config& config() const;
  // A few lines for people to read.
  std::string summary() const;

 private:
  std::unique_ptr<detail::Runtime> runtime_;
};

}  // namespace fp8opt
