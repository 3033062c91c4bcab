#include <algorithm>
#include <chrono>
#include <cstring>
#include <span>

#include "fp8opt/detail/optimizer/decide.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "fp8opt/rule.h"
#include "optimizer/cpu/average.h"
#include "optimizer/cpu/cpu_matrix_passes.h"
#include "optimizer/cpu/norm.h"
#include "optimizer/cpu/packed_update.h"
#include "optimizer/cpu/update.h"
#include "optimizer/engine.h"
#include "optimizer/release.h"
#include "tensor/cpu/processor.h"
#include "tensor/cpu/tasks.h"

namespace fp8opt::detail {
namespace {

struct Task {
  int index;  // of its parameter, or of its Part
  Range range;
};

struct alignas(64) ThreadTally {
  Tally sums;
  std::uint32_t overflow_id = kNoTensor;
};

enum class Extent : std::uint8_t { owned, whole };

std::vector<Task> cut_into_tasks(const std::vector<ParameterPlan>& parameters, Extent extent) {
  std::vector<Task> all;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const ParameterPlan& parameter = parameters[index];
    const Tasks tasks(extent == Extent::owned ? parameter.owned : parameter.weight.all(),
                      granule_of(parameter));
    for (std::int64_t task = 0; task < tasks.count(); ++task) all.push_back({index, tasks[task]});
  }
  return all;
}

std::span<const Task> tasks_between(const std::vector<Task>& tasks, Range indices) {
  return {std::ranges::lower_bound(tasks, indices.begin, {}, &Task::index),
          std::ranges::lower_bound(tasks, indices.end, {}, &Task::index)};
}

// What the rule of a stage is to take for the parameter; see parts.h.
ParameterPlan staged_plan(ParameterPlan parameter, const Part& part, Stage stage, UpdateScalars& scalars) {
  const TensorRef staged =
      part.staged != nullptr ? float_ref(part.staged, parameter.weight, part.range) : parameter.master;
  if (advances_momentum(stage)) {
    scalars.weight_scale = 1;
    return {.grad = parameter.grad,
            .weight = parameter.slots[0],
            .master = parameter.slots[0],
            .slots = {staged},
            .placement = parameter.placement};
  }
  scalars.grad_factor = 1;
  parameter.grad = staged;
  return parameter;
}

// Block scales go too, or one that records an overflow would outlive it.
void zero(const TensorRef& grad, Range range) {
  if (grad.empty()) return;
  std::memset(grad.codes_at(range.begin), 0, code_bytes(grad.dtype, range.size()));
  if (range.begin == 0 && grad.block_scales != nullptr) {
    std::memset(grad.block_scales, 0, block_scale_bytes(grad.scaling, grad.rows, grad.cols));
  }
}

class CpuEngine final : public Engine {
 public:
  explicit CpuEngine(const EngineSetup& setup)
      : plan_(setup.plan),
        processor_(setup.context),
        caster_(processor_.instruction_set()),
        add_squares_(add_squares_for(processor_.instruction_set())),
        average_(processor_.instruction_set()),
        tasks_(cut_into_tasks(setup.parameters, Extent::owned)),
        whole_tasks_(cut_into_tasks(setup.parameters, Extent::whole)),
        tallies_(processor_.threads()) {}

  void clear_tally() override {
    enter(Phase::measure);
    std::fill_n(plan_.tally, plan_.tally_words(), 0);
    for (int index = 0; index < plan_.parameter_count; ++index) plan_.states[index].nonfinite = 0;
  }

  void measure(Range parameters) override { measure(plan_, parameters); }

  void decide(bool veto) override {
    enter(Phase::update);
    detail::decide(plan_, veto);
    record_tensor_norms();
    for (int index = 0; index < plan_.parameter_count; ++index) begin_update(plan_, index);
    std::fill_n(plan_.weight_amax, plan_.amax_count, 0);
  }

  void decide_tensor(int parameter) override {
    measure(plan_.for_one_tensor(), {parameter, parameter + 1});
    detail::decide_tensor(plan_, parameter);
    begin_update(plan_, parameter);
  }

  void close_released_step() override {
    enter(Phase::update);
    record_released_step(plan_);
    record_tensor_norms();
    for (int index = 0; index < plan_.parameter_count; ++index) forget_released(plan_, index);
    std::fill_n(plan_.tally, plan_.tally_words(), 0);
  }

  std::unique_ptr<Updater> make_updater(const Algorithm& algorithm) override {
    return std::make_unique<RuleUpdater>(*this, algorithm);
  }

  std::unique_ptr<PartUpdater> make_part_updater(std::vector<Part> parts) override {
    return std::make_unique<StageUpdater>(*this, std::move(parts));
  }

  std::unique_ptr<MatrixPasses> make_matrix_passes() override { return make_cpu_matrix_passes(processor_); }

  void finish_weights() override {
    bool any_recast = false;
    for (int index = 0; index < plan_.parameter_count; ++index) {
      settle_weight(plan_, index, WeightWrite::after_range);
      any_recast = any_recast || plan_.states[index].recast != 0;
    }
    if (any_recast) for_each(tasks_, [&](const Task& task, int /*thread*/) { recast(task); });
    enter(Phase::idle);
  }

  void unscale_gradients(Range parameters, float* const* destinations) override {
    for_each(tasks_of(parameters), [&](const Task& task, int /*thread*/) {
      if (plan_.states[task.index].change == Change::none) return;
      alignas(64) float values[kTile];
      for_each_tile(task.range, [&](TileSpan span) {
        caster_.load(plan_.parameters[task.index].grad, span, plan_.scalars->grad_factor, values);
        std::copy_n(values, span.count, destinations[task.index] + span.begin);
      });
    });
  }

  void zero_gradients() override {
    for_each(whole_tasks_,
             [&](const Task& task, int /*thread*/) { zero(plan_.parameters[task.index].grad, task.range); });
  }

  bool fault_seen() override { return plan_.scalars->fault != 0; }
  void clear_fault() override { plan_.scalars->fault = 0; }

  void enter(Phase phase) override {
    clock_.enter(phase,
                 std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
  }
  PhaseTimes times() override { return clock_.times(); }

 private:
  class RuleUpdater final : public Updater {
   public:
    RuleUpdater(const CpuEngine& engine, const Algorithm& algorithm)
        : engine_(engine),
          pass_(engine.processor_.instruction_set(), algorithm.rule()),
          packed_pass_(engine.processor_.instruction_set(), algorithm.name() == AdamRule<true>::name) {}

    void update(Range parameters) override {
      const StepPlan& plan = engine_.plan_;
      if (plan.scalars->applying == 0) return;
      engine_.for_each(engine_.tasks_of(parameters), [&](const Task& task, int /*thread*/) {
        if (plan.states[task.index].change == Change::none) return;
        const ParameterPlan& parameter = plan.parameters[task.index];
        const UpdateScalars scalars = update_scalars(plan, task.index);
        const std::uint32_t amax = parameter.has_packed_moments()
                                       ? packed_pass_.run(parameter, scalars, task.range)
                                       : pass_.run(parameter, scalars, task.range).amax_bits;
        engine_.follow_update(parameter, scalars, task.range, amax);
      });
    }

   private:
    const CpuEngine& engine_;
    RangeUpdate pass_;
    PackedUpdate packed_pass_;
  };

  class StageUpdater final : public PartUpdater {
   public:
    StageUpdater(const CpuEngine& engine, std::vector<Part> parts)
        : engine_(engine), parts_(std::move(parts)) {
      for (int index = 0; index < std::ssize(parts_); ++index) {
        const Part& part = parts_[index];
        const Tasks tasks(part.range, granule_of(engine.plan_.parameters[part.parameter]));
        for (std::int64_t task = 0; task < tasks.count(); ++task) tasks_.push_back({index, tasks[task]});
      }
      for (const Stage stage : {Stage::momentum, Stage::nesterov_momentum, Stage::descend, Stage::assign}) {
        passes_.emplace_back(engine.processor_.instruction_set(),
                             with_stage_rule(stage, [](auto functor) { return make_rule(functor); }));
      }
    }

    void update(Stage stage, Range parts) override {
      const StepPlan& plan = engine_.plan_;
      engine_.for_each(tasks_between(tasks_, parts), [&](const Task& task, int /*thread*/) {
        const Part& part = parts_[task.index];
        if (plan.states[part.parameter].change == Change::none) return;
        UpdateScalars scalars = update_scalars(plan, part.parameter);
        const ParameterPlan staged = staged_plan(plan.parameters[part.parameter], part, stage, scalars);
        const RangeUpdate& pass = passes_[static_cast<std::size_t>(stage)];
        engine_.follow_update(staged, scalars, task.range, pass.run(staged, scalars, task.range).amax_bits);
      });
    }

   private:
    const CpuEngine& engine_;
    std::vector<Part> parts_;
    std::vector<Task> tasks_;
    std::vector<RangeUpdate> passes_;  // by Stage
  };

  std::span<const Task> tasks_of(Range parameters) const { return tasks_between(tasks_, parameters); }

  void follow_update(const ParameterPlan& parameter, const UpdateScalars& scalars, Range range,
                     std::uint32_t amax_bits) const {
    if (has_tensor_scale(parameter)) raise_atomically(plan_.weight_amax[parameter.amax_slot], amax_bits);
    if (!parameter.average.empty()) average_.run(parameter, scalars, range);
  }

  void record_tensor_norms() const {
    for (int id = 0; id < plan_.tensor_sum_count; ++id) record_tensor_norm(plan_, id);
  }

  template <class Body>
  void for_each(std::span<const Task> tasks, const Body& body) const {
    processor_.for_each(std::ssize(tasks), [&](std::int64_t task, int thread) { body(tasks[task], thread); });
  }

  void recast(const Task& task) const {
    const ParameterPlan& parameter = plan_.parameters[task.index];
    const ParameterState& state = plan_.states[task.index];
    if ((state.recast & kRecastWeight) != 0) {
      caster_.cast(parameter.master, parameter.weight, task.range, {.scale = &state.scale});
    }
    if ((state.recast & kRecastTransposed) != 0) {
      caster_.cast(source_of_transposed(parameter), parameter.transposed, task.range,
                   {.scale = &state.scale, .arrangement = transposing_into(parameter.transposed)});
    }
  }

  void measure(const StepPlan& plan, Range parameters) {
    std::ranges::fill(tallies_, ThreadTally{});
    for_each(tasks_of(parameters),
             [&](const Task& task, int thread) { measure(plan, task, tallies_[thread]); });
    Tally& total = *reinterpret_cast<Tally*>(plan.tally);
    std::uint64_t& overflow = plan.tally[kTallyHeaderWords + plan.rank];
    for (const ThreadTally& tally : tallies_) {
      total.dense.add(tally.sums.dense);
      total.expert.add(tally.sums.expert);
      overflow = std::max<std::uint64_t>(overflow, ~tally.overflow_id);
    }
  }

  void measure(const StepPlan& plan, const Task& task, ThreadTally& tally) const {
    const ParameterPlan& parameter = plan.parameters[task.index];
    if (parameter.grad.empty()) return;
    ExactSum squares;
    const bool is_finite = add_squares_(caster_, parameter.grad, task.range, squares);
    if (plan.counts(parameter)) (parameter.is_expert ? tally.sums.expert : tally.sums.dense).add(squares);
    if (plan.tensor_sums != nullptr) {
      TensorSum& own = plan.tensor_sums[parameter.id];
      if (parameter.counts_in_norm) add_atomically(own.squares, squares);
      __atomic_store_n(is_finite ? &own.is_measured : &own.is_nonfinite, 1, __ATOMIC_RELAXED);
    }
    if (is_finite) return;
    raise_atomically(plan.states[task.index].nonfinite, 1);
    tally.overflow_id = std::min(tally.overflow_id, parameter.id);
  }

  StepPlan plan_;
  Processor processor_;
  Caster caster_;
  AddSquares add_squares_;
  RangeAverage average_;
  std::vector<Task> tasks_;
  std::vector<Task> whole_tasks_;
  std::vector<ThreadTally> tallies_;
  PhaseClock clock_;
};

}  // namespace

std::unique_ptr<Engine> make_cpu_engine(const EngineSetup& setup) {
  return std::make_unique<CpuEngine>(setup);
}

}  // namespace fp8opt::detail
