#include "fp8opt/detail/base/check.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include "tensor/cpu/tiles.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

// Tests are compiled as a user's code is, so they have to ask the program.
bool library_is_sanitized() { return dlsym(RTLD_DEFAULT, "__asan_init") != nullptr; }

TEST(DebugCheck, IsNeverEvaluatedInAUsersBuild) {
  int evaluations = 0;
  FP8OPT_CHECK(++evaluations < 0);
  EXPECT_EQ(evaluations, 0);
}

// All the memory is there, so no sanitizer has anything to object to.
TEST(DebugCheck, StopsATileThatStartsInsideABlockOnlyUnderTheSanitizers) {
  CPU_ONLY();
  std::uint16_t codes[256] = {};
  std::uint8_t scales[2] = {};
  const detail::TensorRef tensor{.data = codes,
                                 .block_scales = scales,
                                 .rows = 1,
                                 .cols = 256,
                                 .dtype = DType::f16,
                                 .scaling = Scaling::flat_128};
  const auto load_from = [&](std::int64_t begin) {
    alignas(64) float values[detail::kTile];
    detail::tile_ops(InstructionSet::portable).load(tensor, {begin, 128}, 1, values);
    return values[0];
  };
  EXPECT_EQ(load_from(128), 0);
  if (library_is_sanitized()) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_DEATH(load_from(64), "tensor_ref.h:[0-9]+: check failed: .*kStateBlock");
  } else {
    EXPECT_EQ(load_from(64), 0);
  }
}

}  // namespace
}  // namespace fp8opt::test
