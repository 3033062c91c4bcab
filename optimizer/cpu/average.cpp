#include "optimizer/cpu/average.h"

#include "fp8opt/rule.h"
#include "optimizer/state_arena.h"

namespace fp8opt::detail {
namespace {

// The average has the weight's place, and the master the gradient's.
struct AverageRule {
  static constexpr std::array<Slot, 0> slots{};

  float decay;

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& /*step*/, Real& average, const Real& master,
                                Real* /*state*/) const {
    average = fma(Real(decay), average - master, master);
  }
};

}  // namespace

RangeAverage::RangeAverage(InstructionSet instruction_set)
    : caster_(instruction_set), kernel_(cpu_rule_kernel<AverageRule>(instruction_set)) {}

void RangeAverage::run(const ParameterPlan& parameter, const UpdateScalars& scalars, Range range) const {
  TensorRef master = parameter.master;
  const float factor = master.scale_inv != nullptr ? 1 / scalars.weight_scale : 1;
  master.scale_inv = nullptr;  // it is still the last step's
  const AverageRule rule{scalars.average_decay};
  alignas(64) float values[kTile];
  for_each_tile(range, [&](TileSpan span) {
    caster_.load(master, span, factor, values);
    kernel_(&rule, scalars.step, reinterpret_cast<float*>(parameter.average.codes_at(span.begin)), values,
            nullptr, 0, in_whole_cache_lines(span.count));
  });
}

}  // namespace fp8opt::detail
