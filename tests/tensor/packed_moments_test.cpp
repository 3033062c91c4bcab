// The expected words and values follow from docs/checkpoint-format.md.
#include "tensor/packed_moments.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using detail::PackedMoments;
using testing::Each;
using testing::ElementsAre;

class Packing : public testing::Test {
 protected:
  using Values = std::vector<float>;

  void SetUp() override { CPU_ONLY(); }

  static PackedMoments pack(const Values& m, const Values& v, float root_offset) {
    return detail::pack_moments(m.data(), v.data(), std::ssize(m), root_offset);
  }

  static std::pair<Values, Values> unpack(const PackedMoments& packed) {
    Values m(packed.words.size());
    Values v(m.size());
    unpack_m(packed, m.data());
    unpack_v(packed, v.data());
    return {m, v};
  }

  // The roots span 2^24 within a block, and much more between blocks. The last block is partial.
  static std::pair<Values, Values> spread_moments() {
    Values m = gaussian(1000, 1);
    Values v = uniform(1000, 2);
    for (std::size_t i = 0; i < m.size(); ++i) {
      const auto block = i / 128;
      const float root = std::exp2(24 * v[i] + 8 * static_cast<float>(block) - 50);
      m[i] *= root;
      v[i] = root * root;
    }
    return {m, v};
  }
};

// The roots are 4, 1.5 and 3, and with an offset of 1 the directions are 15/16, -1/2 and 0. So the least root
// is 2^(2 - 31), and the unit 2^-4.
TEST_F(Packing, GivesTheWordsAndScalesOfTheFormat) {
  const Values m{4.6875, -1.25, 0};
  const Values v{16, 2.25, 9};
  const PackedMoments packed = pack(m, v, 1);
  EXPECT_THAT(packed.root_scales, ElementsAre(127 - 29));
  EXPECT_THAT(packed.direction_scales, ElementsAre(127 - 4));
  EXPECT_THAT(packed.words, ElementsAre(31 << 11 | 15, 29 << 11 | 32 << 5 | (32 - 8), 30 << 11 | 32 << 5));
  EXPECT_EQ(unpack(packed), std::pair(m, v));
  EXPECT_EQ(count_largest_codes(packed, detail::Storage::direction_5), 1);
  EXPECT_EQ(count_largest_codes(packed, detail::Storage::root_11), 0);
}

TEST_F(Packing, EveryWordUnpacksToItsValue) {
  PackedMoments packed{.root_offset = 0x1p-10F};
  packed.resize(65536);
  for (int word = 0; word < 65536; ++word) packed.words[word] = static_cast<std::uint16_t>(word);
  std::ranges::fill(packed.root_scales, 127 - 20);
  std::ranges::fill(packed.direction_scales, 127 - 3);
  const auto [m, v] = unpack(packed);
  for (int word = 0; word < 65536; ++word) {
    const double root = std::ldexp(1 + (word >> 5) % 64 / 64.0, (word >> 11) - 20);
    const int count = word % 32 - (word % 32 < 16 ? 0 : 32);
    const double expected = count / 8.0 * (root + 0x1p-10);
    ASSERT_EQ(v[word], root * root) << word;
    ASSERT_NEAR(m[word], expected, std::abs(expected) * 0x1p-23) << word;
  }
  EXPECT_EQ(count_largest_codes(packed, detail::Storage::direction_5), 2 * 2048);
  EXPECT_EQ(count_largest_codes(packed, detail::Storage::root_11), 32);
}

// A root has six mantissa bits. The largest direction of a block is at least 7.5 units.
TEST_F(Packing, RoundsToNearest) {
  constexpr float kOffset = 1e-8F;
  const auto [m, v] = spread_moments();
  const auto [kept_m, kept_v] = unpack(pack(m, v, kOffset));
  const auto denominator = [&roots = kept_v](std::size_t i) { return std::sqrt(roots[i]) + kOffset; };
  std::vector<double> largest(8);
  for (std::size_t i = 0; i < m.size(); ++i)
    largest[i / 128] = std::max<double>(largest[i / 128], std::abs(m[i]) / denominator(i));
  for (std::size_t i = 0; i < m.size(); ++i) {
    ASSERT_NEAR(std::sqrt(kept_v[i]), std::sqrt(v[i]), std::ldexp(1.0, std::ilogb(std::sqrt(v[i])) - 7)) << i;
    ASSERT_NEAR(kept_m[i], m[i], largest[i / 128] / 15 * denominator(i)) << i;
  }
}

TEST_F(Packing, WhatWasUnpackedKeepsItsValues) {
  const auto [m, v] = spread_moments();
  for (const float offset : {0.0F, 3e-10F, 1.0F}) {
    const auto once = unpack(pack(m, v, offset));
    EXPECT_EQ(unpack(pack(once.first, once.second, offset)), once) << offset;
  }
}

TEST_F(Packing, ASmallRootIsRaisedUnlessItsWholeBlockIsZero) {
  Values v(130);
  v[0] = 1;
  v[1] = 1e-30F;
  const auto [kept_m, kept_v] = unpack(pack(Values(130), v, 0));
  Values expected(128, 0x1p-62F);
  expected[0] = 1;
  expected.resize(130);
  EXPECT_EQ(kept_v, expected);
  EXPECT_THAT(kept_m, Each(0));
}

TEST_F(Packing, FiniteMomentsStayFinite) {
  for (const auto& [m, v, offset] : {std::tuple{1.0F, 0.0F, 0.0F},
                                     {1e-30F, 0.0F, 0.0F},
                                     {-1e30F, 1e-30F, 1e-30F},
                                     {1.0F, FLT_MAX, 1e-8F}}) {
    const auto [kept_m, kept_v] = unpack(pack({m}, {v}, offset));
    EXPECT_TRUE(std::isfinite(kept_m[0]) && std::isfinite(kept_v[0])) << m << " " << v;
  }
  EXPECT_NEAR(unpack(pack({1}, {0}, 0)).first[0], 1, 1.0 / 15);
}

TEST_F(Packing, AValueThatIsNotFiniteSpoilsItsOwnBlockAlone) {
  for (const auto& [bad_m, bad_v] :
       {std::pair{NAN, 1.0F}, {-INFINITY, 1.0F}, {1.0F, NAN}, {0.0F, INFINITY}, {1.0F, -1.0F}}) {
    Values m(257, 1);
    Values v(257, 1);
    m[200] = bad_m;
    v[200] = bad_v;
    const PackedMoments packed = pack(m, v, 0);
    EXPECT_THAT(packed.direction_scales, ElementsAre(127 - 3, 255, 127 - 3));
    EXPECT_THAT(packed.root_scales, ElementsAre(127 - 31, 255, 127 - 31));
    EXPECT_EQ(count_largest_codes(packed, detail::Storage::root_11), 0);
    const auto [kept_m, kept_v] = unpack(packed);
    for (int i = 0; i < 257; ++i) {
      ASSERT_TRUE(i / 128 == 1 ? std::isnan(kept_m[i]) && std::isnan(kept_v[i])
                               : kept_m[i] == 1 && kept_v[i] == 1)
          << i;
    }
  }
}

}  // namespace
}  // namespace fp8opt::test
