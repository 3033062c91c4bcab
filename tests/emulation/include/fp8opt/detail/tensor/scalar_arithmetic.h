// Takes the place of fp8opt/detail/tensor/scalar_arithmetic.h, with the GPU's NaN.
#pragma once

#include <cmath>

#include "tests/emulation/conversions.h"

namespace fp8opt::detail::scalar {

static inline float add(float a, float b) { return emulation::as_result(a + b); }
static inline float sub(float a, float b) { return emulation::as_result(a - b); }
static inline float mul(float a, float b) { return emulation::as_result(a * b); }
static inline float mul_add(float a, float b, float c) { return emulation::as_result(std::fma(a, b, c)); }

}  // namespace fp8opt::detail::scalar
