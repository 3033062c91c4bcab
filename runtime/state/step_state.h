// What lasts from step to step besides masters and moments: settings, rates, the loss scale, counters and the
// history. Getters of what is in the backend's memory wait, and setters are queued.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/detail/optimizer/plan.h"
#include "runtime/state/state_store.h"
#include "runtime/state/tensor_norms.h"

namespace fp8opt::detail {

// The unnamed group, then those of Config::groups.
std::vector<GroupState> configured_groups(const Config& config);

// Throws ConfigError for a value out of range.
void check_hyperparameters(const Hyperparameters& values, std::size_t group);

// The gradients that a step reads.
inline GradientTable gradients_in(const StepPlan& plan) {
  return {plan.parameter_count == 0 ? nullptr : &plan.parameters->grad, sizeof(ParameterPlan)};
}

class StepState {
 public:
  // The optimizer's hyperparameters, whoever supplied them, are in config.optimizer.
  StepState(const Ranks& ranks, const Sharding& sharding, const StateStore& store, Config config);

  const Config& config() const { return config_; }
  const StepPlan& plan() const { return plan_; }
  // With the words that ranks add after StepPlan::tally_words.
  std::size_t tally_size() const { return tally_.size(); }

  // Stepper::read_scalars also throws an error that the backend has latched.
  StepScalars scalars() const { return scalars_.read(0); }
  std::vector<GroupState> groups() const { return groups_.read(); }
  ParameterState parameter(int plan) const { return parameters_.read(plan); }
  std::vector<ParameterState> parameters() const { return parameters_.read(); }
  void write_groups(const std::vector<GroupState>& groups) { groups_.write(groups); }
  void write_parameters(const std::vector<ParameterState>& parameters) { parameters_.write(parameters); }

  // Of the step that has been measured, and of the last that `scalars` count.
  StepReport assess(const StepScalars& scalars) const;
  StepReport last_step(const StepScalars& scalars) const;
  // Oldest first.
  std::vector<StepReport> history(std::int64_t after_step = 0) const;

  // As FP8Optimizer's.
  void set_loss_scale(float scale);
  void override_loss_scale(std::optional<float> scale);
  void set_lr(double lr);
  void set_lr(const std::string& name, double lr);

  // The loss waits apart from the tally, which each measuring clears, until the step has been recorded.
  void report_loss(float loss);
  void report_loss(const float* loss);
  void add_loss_to_tally();
  void forget_loss() { has_loss_ = false; }

  // For a framework that keeps the settings and the loss scale itself. A group goes by its place in groups().
  void set_hyperparameters(std::size_t group, const Hyperparameters& values);
  // Floats in the backend's memory, for the next step. Null stands for 1, and for 0.
  void follow_scaler(const float* scale, const float* overflow);

  // For loads. The first does nothing unless the stage is a later one.
  void enter_stage(std::int64_t stage);
  void restore(const Config& config, const ScalerState& scaler, const StepCounts& counts,
               const std::vector<StepReport>& history, const RecentNorms& recent_norms = {});

  // Why the state cannot be trusted until a load succeeds; empty if it can.
  const std::string& broken() const { return broken_; }
  void set_broken(std::string reason) { broken_ = std::move(reason); }
  // If the work throws, the state is broken for this reason. It allocates only the first time.
  template <class Work>
  void changing_state(std::string_view reason, const Work& work) {
    broken_ = reason;
    work();
    broken_.clear();
  }

 private:
  void write_scalars(StepScalars scalars);
  void watch_betas(std::size_t group, double beta1, double beta2);
  void watch_configured_betas();
  void write_lr(std::size_t group, double lr);
  // Gives the group its configured ratio to the leader's new rate.
  void follow_lr(int leader, double lr, int group);
  StepReport report_of(const StepRecord& record) const;
  std::uint32_t id_of(const std::string& name);

  std::shared_ptr<Device> device_;
  Config config_;
  std::vector<bool> watches_betas_;  // by group: some do not suit packed moments, and one rank says so once
  std::vector<std::string> tensor_names_;  // by id; a load may append names that its history uses
  bool overridden_ = false;  // mirrors ScalerState::override_scale, so that setters need not wait
  bool has_loss_ = false;
  std::string broken_;

  Buffer<ParameterState> parameters_;
  Buffer<GroupState> groups_;
  Buffer<StepScalars> scalars_;
  Buffer<StepRecord> history_;
  Buffer<std::uint64_t> tally_;
  Buffer<std::uint64_t> tensor_tally_;
  Buffer<std::uint32_t> weight_amax_;
  Buffer<ReportedLoss> loss_;
  TensorNorms tensor_norms_;
  StepPlan plan_;
};

}  // namespace fp8opt::detail
