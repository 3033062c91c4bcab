// What stands behind an FP8Optimizer. It reaches the backend's memory only through the Device and the Engine.
// Its callers hold an IeeeMode.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/context.h"
#include "fp8opt/detail/base/process.h"
#include "fp8opt/detail/optimizer/plan.h"
#include "fp8opt/optimizer.h"
#include "fp8opt/report.h"
#include "optimizer/engine.h"
#include "runtime/parameter_table.h"
#include "runtime/ranks/ranks.h"
#include "runtime/state_arena.h"
#include "runtime/whole_tensor_step.h"

namespace fp8opt::detail {

class ResumeState;

// The optimizer that a constructor was given; with neither, it is the configuration's.
struct OptimizerChoice {
  std::optional<Rule> rule;
  std::optional<std::shared_ptr<Optimizer>> subclass;
};

// Whether construction reads the weights, or leaves the masters for a load to fill.
enum class Start : std::uint8_t { from_weights, empty };

class Runtime {
 public:
  Runtime(const std::vector<Parameter>& parameters, const Config& settings, const Context& where,
          const OptimizerChoice& choice, Start start);

  // step.cpp

  // Leaves its phase open, which saves a launch where apply follows at once.
  void measure();
  void apply(bool veto);
  void set_grad(const Entry& entry, const TensorView& grad);
  void zero_grad();
  // Once weight_amax holds this rank's part: settles the scales, casts what is due, and gathers the shards.
  void finish_weights();

  // Throws ArgumentError between measure and apply.
  void require_between_steps(std::string_view call) const;
  // Waits, and throws the error that the backend has latched, if any.
  StepScalars read_scalars();
  void write_scalars(const StepScalars& values);
  // Oldest first.
  std::vector<StepRecord> read_history();
  StepReport report_of(const StepRecord& record) const;

  // masters.cpp

  // Takes each master from the initial values, where they are wanted and given, or else from the weight.
  // Refuses values that are not finite before it changes anything.
  // `chosen` limits it to some entries, alike on all ranks; empty is all.
  void take_masters(bool use_initial, const std::vector<bool>& chosen = {});
  // Rebuilds working weights and their scales from masters that changed outside a step: a change and a
  // state for each plan. It allocates nothing.
  void rebuild_weights(const std::vector<Change>& changes, std::vector<ParameterState> values);
  // Casts the transposed copy, if any, from the weight as it stands.
  void transpose_weight(const Entry& entry) const;
  // Decodes a range, which starts on a block, into host memory, through a bounded buffer.
  void read_floats(const TensorRef& tensor, Range range, float* host) const;

  // written_weights.cpp

  void take_weights(const std::vector<Parameter>& written);

  // runtime.cpp

  // Throws in a forked child, unless the optimizer is on the CPU and has no other ranks.
  void require_usable_here() const;

  // From `config`. The rule's hyperparameters, whoever supplied them, are in config.optimizer.
  StepSettings configured_settings() const;
  std::vector<GroupState> configured_groups() const;

  Context context;
  std::shared_ptr<Device> device;
  Ranks ranks;
  Config config;
  ParameterTable table;
  std::set<DType> weight_types;  // of the parameters that any rank trains

  std::shared_ptr<Optimizer> subclass;  // null for a rule
  std::vector<std::string> slot_names;
  Rule rule;  // of a subclass, only the name and the slots
  bool built_in = false;

  std::vector<std::string> tensor_names;  // by id, for reports; a load may append names that its history uses
  std::vector<ParameterPlan> plans;       // the host's copy
  std::vector<int> entry_of_plan;
  StateArena arena;

  // The memory behind step_plan.
  Buffer<ParameterPlan> parameter_plans;
  Buffer<ParameterState> states;
  Buffer<GroupState> groups;
  Buffer<StepScalars> scalars;
  Buffer<StepRecord> history;
  Buffer<std::uint64_t> tally;
  Buffer<std::uint32_t> weight_amax;
  Buffer<float> amax_histories;
  StepPlan step_plan;

  Buffer<std::uint32_t> written_amax;  // kept, because a loop may write a weight before every step

  std::unique_ptr<Engine> engine;
  std::optional<WholeTensorStep> whole_tensor_step;

  bool measured = false;    // apply or skip is due
  bool overridden = false;  // mirrors ScalerState::override_scale, so that setters need not wait
  std::string broken;       // why the state cannot be trusted until a load succeeds; empty if it can

  std::shared_ptr<ResumeState> resume;  // last, so that a background save ends first

 private:
  Process process_;

  void choose_optimizer(const OptimizerChoice& choice);
  void plan_parameters();
  void allocate_state();
  void allocate_step();
  void start_engine();
  void require_usable();
  [[noreturn]] void throw_fault(const StepScalars& values);
};

// summary.cpp
std::string describe_state(const Runtime& runtime);
std::string summarize(Runtime& runtime);

}  // namespace fp8opt::detail
