#include <algorithm>
#include <chrono>
#include <cstring>
#include <span>

#include "fp8opt/detail/optimizer/decide.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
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
  int index;  // of its parameter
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
    for (int index = 0; index < plan_.parameter_count; ++index) forget_released(plan_, index);
    std::fill_n(plan_.tally, plan_.tally_words(), 0);
  }

  std::unique_ptr<Updater> make_updater(const Algorithm& algorithm) override {
    return std::make_unique<RuleUpdater>(*this, algorithm);
  }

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
        if (has_tensor_scale(parameter)) raise_atomically(plan.weight_amax[parameter.amax_slot], amax);
      });
    }

   private:
    const CpuEngine& engine_;
    RangeUpdate pass_;
    PackedUpdate packed_pass_;
  };

  std::span<const Task> tasks_of(Range parameters) const {
    return {std::ranges::lower_bound(tasks_, parameters.begin, {}, &Task::index),
            std::ranges::lower_bound(tasks_, parameters.end, {}, &Task::index)};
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
    ExactSum uncounted;
    ExactSum& sum = parameter.is_expert ? tally.sums.expert : tally.sums.dense;
    if (add_squares_(caster_, parameter.grad, task.range, plan.counts(parameter) ? sum : uncounted)) return;
    raise_atomically(plan.states[task.index].nonfinite, 1);
    tally.overflow_id = std::min(tally.overflow_id, parameter.id);
  }

  StepPlan plan_;
  Processor processor_;
  Caster caster_;
  AddSquares add_squares_;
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
