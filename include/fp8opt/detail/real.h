// The number type that rules compute with. Each operation is one correctly rounded instruction, written as
// assembly so that no compiler flag can fuse, reorder or approximate it.
#pragma once

#include <cmath>

#include "fp8opt/detail/macros.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

// `Lanes` supplies a Vector of floats and its operations. They take references, because a rule's own code is
// compiled without the instruction set until it is inlined.
template <class Lanes>
class Real {
 public:
  using Vector = typename Lanes::Vector;

  FP8OPT_INLINE Real() {}  // NOLINT(modernize-use-equals-default): leaves the lanes unset
  FP8OPT_INLINE Real(double value) { Lanes::splat(lanes, static_cast<float>(value)); }
  FP8OPT_INLINE Real(float value) { Lanes::splat(lanes, value); }
  FP8OPT_INLINE Real(int value) { Lanes::splat(lanes, static_cast<float>(value)); }
  // A trivial copy would be passed in registers that vary by target.
  // NOLINTNEXTLINE(modernize-use-equals-default)
  FP8OPT_INLINE Real(const Real& other) : lanes(other.lanes) {}
  Real& operator=(const Real&) = default;

#define FP8OPT_OPERATOR(symbol, operation)                                  \
  FP8OPT_INLINE friend Real operator symbol(const Real& a, const Real& b) { \
    Real result;                                                            \
    Lanes::operation(result.lanes, a.lanes, b.lanes);                       \
    return result;                                                          \
  }                                                                         \
  FP8OPT_INLINE Real& operator symbol##=(const Real& other) { return *this = *this symbol other; }
  FP8OPT_OPERATOR(+, add)
  FP8OPT_OPERATOR(-, sub)
  FP8OPT_OPERATOR(*, mul)
  FP8OPT_OPERATOR(/, div)
#undef FP8OPT_OPERATOR

  // a * b + c, rounded once.
  FP8OPT_INLINE friend Real fma(const Real& a, const Real& b, const Real& c) {
    Real result = c;
    Lanes::add_product(result.lanes, a.lanes, b.lanes);
    return result;
  }

  FP8OPT_INLINE friend Real sqrt(const Real& a) {
    Real result;
    Lanes::sqrt(result.lanes, a.lanes);
    return result;
  }

  // a > b ? then : otherwise, lane by lane.
  FP8OPT_INLINE friend Real if_greater(const Real& a, const Real& b, const Real& then,
                                       const Real& otherwise) {
    Real result = otherwise;
    Lanes::take_if_greater(result.lanes, a.lanes, b.lanes, then.lanes);
    return result;
  }

  FP8OPT_INLINE friend Real operator-(const Real& a) { return a * -1; }
  FP8OPT_INLINE friend Real max(const Real& a, const Real& b) { return if_greater(b, a, b, a); }
  FP8OPT_INLINE friend Real min(const Real& a, const Real& b) { return if_greater(a, b, b, a); }
  FP8OPT_INLINE friend Real abs(const Real& a) { return max(a, -a); }
  FP8OPT_INLINE friend Real sign(const Real& a) { return if_greater(a, 0, 1, if_greater(0, a, -1, a)); }

  Vector lanes;
};

template <class Number>
FP8OPT_INLINE RuleStep<Number> step_in_lanes(const RuleStep<float>& step) {
  return {step.lr,    step.weight_decay,    step.beta1,
          step.beta2, step.one_minus_beta1, step.one_minus_beta2,
          step.eps,   step.bias1,           step.inv_sqrt_bias2,
          step.t};
}

// Any processor. Volatile operands hide the arithmetic from the optimizer. A root or quotient taken in double
// rounds to the right float.
struct PortableLanes {
  using Vector = float;
  using Hidden = const volatile float;

  static void splat(float& out, float value) { out = value; }
  static void keep(float& out, float value) {
    Hidden result = value;
    out = result;
  }
  static void add(float& out, Hidden& a, Hidden& b) { keep(out, a + b); }
  static void sub(float& out, Hidden& a, Hidden& b) { keep(out, a - b); }
  static void mul(float& out, Hidden& a, Hidden& b) { keep(out, a * b); }
  static void div(float& out, float a, float b) {
    const volatile double operands[] = {a, b};
    keep(out, static_cast<float>(operands[0] / operands[1]));
  }
  static void sqrt(float& out, float a) {
    const volatile double operand = a;
    keep(out, static_cast<float>(std::sqrt(operand)));
  }
  static void add_product(float& sum, float a, float b) {
    float (*const volatile fused)(float, float, float) = ::fmaf;
    sum = fused(a, b, sum);
  }
  static void take_if_greater(float& out, Hidden& a, Hidden& b, float then) { out = a > b ? then : out; }
};

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)

#define FP8OPT_DETAIL_AVX2 __attribute__((target("avx2,fma")))
#define FP8OPT_DETAIL_AVX512 __attribute__((target("avx512f")))

#define FP8OPT_X86_ARITHMETIC(TARGET)                                                                        \
  TARGET static void splat(Vector& out, float a) { asm("vbroadcastss %1, %0" : "=v"(out) : "v"(a)); }        \
  TARGET static void add(Vector& out, In a, In b) { asm("vaddps %2, %1, %0" : "=v"(out) : "v"(a), "v"(b)); } \
  TARGET static void sub(Vector& out, In a, In b) { asm("vsubps %2, %1, %0" : "=v"(out) : "v"(a), "v"(b)); } \
  TARGET static void mul(Vector& out, In a, In b) { asm("vmulps %2, %1, %0" : "=v"(out) : "v"(a), "v"(b)); } \
  TARGET static void div(Vector& out, In a, In b) { asm("vdivps %2, %1, %0" : "=v"(out) : "v"(a), "v"(b)); } \
  TARGET static void sqrt(Vector& out, In a) { asm("vsqrtps %1, %0" : "=v"(out) : "v"(a)); }                 \
  TARGET static void add_product(Vector& sum, In a, In b) {                                                  \
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));                                              \
  }

struct Avx2Lanes {
  using Vector = float __attribute__((vector_size(32)));
  using In = const Vector&;
  FP8OPT_X86_ARITHMETIC(FP8OPT_DETAIL_AVX2)
  FP8OPT_DETAIL_AVX2 static void take_if_greater(Vector& out, In a, In b, In then) {
    Vector mask;
    asm("vcmpgtps %2, %1, %0" : "=x"(mask) : "x"(a), "x"(b));
    asm("vblendvps %2, %1, %0, %0" : "+x"(out) : "x"(then), "x"(mask));
  }
};

struct Avx512Lanes {
  using Vector = float __attribute__((vector_size(64)));
  using In = const Vector&;
  FP8OPT_X86_ARITHMETIC(FP8OPT_DETAIL_AVX512)
  FP8OPT_DETAIL_AVX512 static void take_if_greater(Vector& out, In a, In b, In then) {
    unsigned short mask;
    asm("vcmpgtps %2, %1, %0" : "=Yk"(mask) : "v"(a), "v"(b));
    asm("vmovaps %1, %0%{%2%}" : "+v"(out) : "v"(then), "Yk"(mask));
  }
};

#undef FP8OPT_X86_ARITHMETIC

#elif defined(__aarch64__) && !defined(__CUDA_ARCH__)

struct NeonLanes {
  using Vector = float __attribute__((vector_size(16)));
  using In = const Vector&;
  static void splat(Vector& out, float a) { out = Vector{a, a, a, a}; }
  static void add(Vector& out, In a, In b) { asm("fadd %0.4s, %1.4s, %2.4s" : "=w"(out) : "w"(a), "w"(b)); }
  static void sub(Vector& out, In a, In b) { asm("fsub %0.4s, %1.4s, %2.4s" : "=w"(out) : "w"(a), "w"(b)); }
  static void mul(Vector& out, In a, In b) { asm("fmul %0.4s, %1.4s, %2.4s" : "=w"(out) : "w"(a), "w"(b)); }
  static void div(Vector& out, In a, In b) { asm("fdiv %0.4s, %1.4s, %2.4s" : "=w"(out) : "w"(a), "w"(b)); }
  static void sqrt(Vector& out, In a) { asm("fsqrt %0.4s, %1.4s" : "=w"(out) : "w"(a)); }
  static void add_product(Vector& sum, In a, In b) {
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  }
  static void take_if_greater(Vector& out, In a, In b, In then) {
    Vector mask;
    asm("fcmgt %0.4s, %1.4s, %2.4s" : "=w"(mask) : "w"(a), "w"(b));
    asm("bit %0.16b, %1.16b, %2.16b" : "+w"(out) : "w"(then), "w"(mask));
  }
};

#endif

}  // namespace fp8opt::detail
