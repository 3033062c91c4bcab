// The tile operations give the bits of the packed kernels, so only these tests notice when those go unused.
#include <gtest/gtest.h>

#include "optimizer/cpu/packed_update.h"
#include "tensor/cpu/processor.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

detail::PackedRoute packed_route(DType weight, detail::Storage master, DType grad) {
  float scale_inv = 0.03F;
  const auto ref = [&](DType dtype) {
    return detail::TensorRef{.scale_inv = detail::format_of(dtype).bits == 8 ? &scale_inv : nullptr,
                             .dtype = dtype};
  };
  detail::ParameterPlan plan{.grad = ref(grad), .weight = ref(weight)};
  plan.master.keep_as(master);
  if (weight == DType::e4m3) plan.policy.weight = detail::WeightWrite::with_master;
  return detail::PackedUpdate(detail::Processor({}).instruction_set(), true).route(plan, {});
}

TEST(PackedRoute, TakesEveryArrayOfTheCommonMixes) {
  CPU_ONLY();
  if (detail::Processor({}).instruction_set() == InstructionSet::portable)
    GTEST_SKIP() << "there are no vectors";
  using enum DType;
  for (const DType grad : {f32, f16, bf16, e4m3, e5m2}) {
    for (const auto& [weight, master] : {std::pair{f32, detail::Storage::f32},
                                         {bf16, detail::Storage::split_bf16_8},
                                         {e4m3, detail::Storage::scaled_i16}}) {
      const detail::PackedRoute route = packed_route(weight, master, grad);
      EXPECT_TRUE(route.takes_grad && route.takes_master);
      EXPECT_EQ(route.takes_weight, weight == e4m3);
    }
  }
}

}  // namespace
}  // namespace fp8opt::test
