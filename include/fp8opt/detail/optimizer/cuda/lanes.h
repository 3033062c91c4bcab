// The number type of rules on a GPU. Like a CPU's vector it holds several elements, which then share the test
// before a root or a division.
#pragma once

#include "fp8opt/detail/real.h"
#include "fp8opt/detail/tensor/cuda/quick_math.h"

namespace fp8opt::detail::gpu {

struct GpuLanes {
  static constexpr int kCount = 8;

  struct Vector {
    float at[kCount];
  };
  using In = const Vector&;

  template <class Value>
  FP8OPT_DEVICE static void fill(Vector& out, const Value& value) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out.at[i] = value(i);
  }

  FP8OPT_DEVICE static void splat(Vector& out, float value) {
    fill(out, [&](int /*i*/) { return value; });
  }
  FP8OPT_DEVICE static void add(Vector& out, In a, In b) {
    fill(out, [&](int i) { return scalar::add(a.at[i], b.at[i]); });
  }
  FP8OPT_DEVICE static void sub(Vector& out, In a, In b) {
    fill(out, [&](int i) { return scalar::sub(a.at[i], b.at[i]); });
  }
  FP8OPT_DEVICE static void mul(Vector& out, In a, In b) {
    fill(out, [&](int i) { return scalar::mul(a.at[i], b.at[i]); });
  }
  FP8OPT_DEVICE static void div(Vector& out, In a, In b) { quotients(out.at, a.at, b.at); }
  FP8OPT_DEVICE static void sqrt(Vector& out, In a) { square_roots(out.at, a.at); }
  FP8OPT_DEVICE static void add_product(Vector& sum, In a, In b) {
    fill(sum, [&](int i) { return scalar::mul_add(a.at[i], b.at[i], sum.at[i]); });
  }
  FP8OPT_DEVICE static void take_if_greater(Vector& out, In a, In b, In then) {
    fill(out, [&](int i) { return ptx::if_greater(a.at[i], b.at[i], then.at[i], out.at[i]); });
  }
};

using Number = Real<GpuLanes>;

FP8OPT_DEVICE Number number_at(const float* values) {
  Number number;
  GpuLanes::fill(number.lanes, [&](int i) { return values[i]; });
  return number;
}

FP8OPT_DEVICE void put_number(float* values, const Number& number) {
#pragma unroll
  for (int i = 0; i < GpuLanes::kCount; ++i) values[i] = number.lanes.at[i];
}

}  // namespace fp8opt::detail::gpu
