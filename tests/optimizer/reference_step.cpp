#include "tests/optimizer/reference_step.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "fp8opt/detail/tensor/format.h"
#include "fp8opt/detail/tensor/noise.h"
#include "tests/support/reference_codec.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

constexpr std::size_t kBlock = 128;
constexpr std::uint32_t kHalf = 0x80000000;  // as noise, it rounds to nearest

float as_float(double value) { return static_cast<float>(value); }

float nearest(DType dtype, double value) {
  return code_value(dtype, nearest_code(dtype, static_cast<float>(value)));
}

double amax_of(const Floats& values, std::size_t begin, std::size_t end) {
  double amax = 0;
  for (std::size_t i = begin; i < end; ++i) amax = std::max<double>(amax, std::abs(values[i]));
  return amax;
}

// The largest power of two at which amax stays within the limit.
double scale_to_fit(double amax, double limit) { return std::exp2(std::floor(std::log2(limit / amax))); }

// Adds a fraction of a step, made of as many noise bits as fp32 has beyond the format, and truncates.
double truncate_with_noise(DType dtype, double value, double step, std::uint32_t noise) {
  const int bits = 23 - detail::format_of(dtype).mantissa_bits;
  const double fine_steps = std::nearbyint(std::ldexp(std::abs(value) / step, bits));
  return std::copysign(std::floor(std::ldexp(fine_steps + (noise >> (32 - bits)), -bits)) * step, value);
}

// Stochastically to the format's precision, as if its exponent had no lower end; then toward zero.
double round_in_block(DType dtype, double value, std::uint32_t noise) {
  const double normal_step = std::ldexp(1.0, std::ilogb(value) - detail::format_of(dtype).mantissa_bits);
  const double step = step_at(dtype, std::abs(value));
  if (dtype != DType::f16) noise <<= 12;  // the low 20 bits
  return std::trunc(truncate_with_noise(dtype, value, normal_step, noise) / step) * step;
}

// Down to a multiple of `step`, after rounding to `bits` binary places and adding as many of the noise's top
// bits.
double floor_with_noise(double value, double step, int bits, std::uint32_t noise) {
  const double fine_steps = std::nearbyint(std::ldexp(value / step, bits));
  return std::floor(std::ldexp(fine_steps + (noise >> (32 - bits)), -bits)) * step;
}

double root_step(double root) { return std::ldexp(1.0, std::ilogb(root) - 6); }

}  // namespace

ReferenceTensor::ReferenceTensor(const std::string& name, const Floats& initial, DType weight_type,
                                 const Config& config)
    : master(initial),
      m(initial.size()),
      v(initial.size()),
      config_(config),
      weight_type_(weight_type),
      state_(initial.size() < 4096 ? StatePrecision::fp32 : config.state),
      name_hash_(XXH64(name.data(), name.size(), 0)),
      counts_(initial.size()),
      units_(initial.size()),
      roots_(initial.size()) {
  store_master();
}

void ReferenceTensor::update(const Floats& gradient, float factor) {
  const OptimizerConfig& adam = config_.optimizer;
  ++t_;
  if (state_ == StatePrecision::compact) return update_compact(gradient, factor);
  const float bias1 = as_float(1 - std::pow(adam.beta1, t_));
  const float inv_sqrt_bias2 = as_float(1 / std::sqrt(1 - std::pow(adam.beta2, t_)));
  const auto denominator = [&](std::size_t i) {
    return std::fma(std::sqrt(v[i]), bias1 * inv_sqrt_bias2, bias1 * as_float(adam.eps));
  };
  for (std::size_t i = 0; i < master.size(); ++i) {
    const float g = decayed_gradient(gradient[i] * factor, i);
    m[i] = std::fma(as_float(1 - adam.beta1), g, as_float(adam.beta1) * m[i]);
    v[i] = std::fma(as_float(1 - adam.beta2) * g, g, as_float(adam.beta2) * v[i]);
    const float direction = m[i] / denominator(i);
    master[i] = std::fma(-as_float(adam.lr), decayed_direction(direction, i), master[i]);
  }
  const Floats ideal = master;
  store_master();
  if (state_ == StatePrecision::minimal && weight_type_ != DType::f32) {
    const float gain = as_float((1 - 1 / adam.beta1) / as_float(std::max(adam.lr, 0x1p-17)));
    for (std::size_t i = 0; i < m.size(); ++i)
      m[i] = std::fma((ideal[i] - master[i]) * gain, denominator(i), m[i]);
  }
  if (state_ != StatePrecision::fp32) {
    store_blocks(m, DType::e4m3, false);
    store_blocks(v, state_ == StatePrecision::fp8 ? DType::f16 : DType::ue5m3, true);
  }
}

float ReferenceTensor::decayed_gradient(float gradient, std::size_t index) const {
  const OptimizerConfig& adam = config_.optimizer;
  return adam.type == OptimizerType::adam ? std::fma(as_float(adam.weight_decay), master[index], gradient)
                                          : gradient;
}

float ReferenceTensor::decayed_direction(float direction, std::size_t index) const {
  const OptimizerConfig& adam = config_.optimizer;
  return adam.type == OptimizerType::adam ? direction
                                          : std::fma(as_float(adam.weight_decay), master[index], direction);
}

void ReferenceTensor::update_compact(const Floats& gradient, float factor) {
  const OptimizerConfig& adam = config_.optimizer;
  const float bias1 = as_float(1 - std::pow(adam.beta1, t_));
  const double bias2 = 1 - std::pow(adam.beta2, t_);
  const double root_bias = 1.0 / as_float(1 / std::sqrt(bias2));
  const double payback = root_bias * (adam.beta1 / (1 - adam.beta1));
  const float last_offset = std::exchange(offset_, as_float(adam.eps * std::sqrt(bias2)));

  Floats directions(master.size());
  for (std::size_t begin = 0; begin < master.size(); begin += kBlock) {
    const std::size_t end = std::min(begin + kBlock, master.size());
    for (std::size_t i = begin; i < end; ++i) {
      const float g = decayed_gradient(gradient[i] * factor, i);
      const float unit = as_float(adam.beta1) * units_[i];
      m[i] =
          std::fma(counts_[i], std::fma(roots_[i], unit, last_offset * unit), as_float(1 - adam.beta1) * g);
      roots_[i] = std::sqrt(std::fma(as_float(1 - adam.beta2) * g, g, as_float(adam.beta2) * v[i]));
    }
    if (const double largest = amax_of(roots_, begin, end); largest != 0) {
      const int top = std::ilogb(std::ceil(largest / root_step(largest)) * root_step(largest));
      for (std::size_t i = begin; i < end; ++i) {
        const double root = std::max<double>(roots_[i], std::ldexp(1.0, std::max(top - 31, -57)));
        roots_[i] = as_float(floor_with_noise(root, root_step(root), 17, noise(i) << 8));
      }
    }
    for (std::size_t i = begin; i < end; ++i) directions[i] = m[i] / (roots_[i] + offset_);
    const float unit = as_float(std::max(1 / scale_to_fit(amax_of(directions, begin, end), 15), 0x1p-60));
    for (std::size_t i = begin; i < end; ++i) {
      units_[i] = unit;
      counts_[i] =
          std::floor(directions[i] / unit + (192 + std::ldexp(as_float(noise(i) & 0xFFFF), -16))) - 192;
      m[i] = counts_[i] * unit * (roots_[i] + offset_);
      v[i] = roots_[i] * roots_[i];
      const float movement = std::fma(counts_[i], -as_float(payback) * unit,
                                      directions[i] * as_float(payback + root_bias / bias1));
      master[i] = std::fma(-as_float(adam.lr), decayed_direction(movement, i), master[i]);
    }
  }
  store_master();
}

void ReferenceTensor::store_integers() {
  for (std::size_t begin = 0; begin < master.size(); begin += kBlock) {
    const std::size_t end = std::min(begin + kBlock, master.size());
    const double unit = std::max(1 / scale_to_fit(amax_of(master, begin, end), 32767), 0x1p-100);
    for (std::size_t i = begin; i < end; ++i)
      master[i] = as_float(floor_with_noise(master[i], unit, 16, t_ > 0 ? noise(i) : kHalf)) + 0.0F;
  }
}

// fp32 has 8 bits beyond those of a bf16 and a byte, and 5 beyond those of an FP16 and a byte.
void ReferenceTensor::store_with_one_more_byte() {
  const int bits = weight_type_ == DType::bf16 ? 8 : 5;
  for (std::size_t i = 0; i < master.size(); ++i) {
    const double step = step_at(weight_type_, std::abs(master[i])) / 256;
    const double kept = floor_with_noise(std::abs(master[i]), step, bits, t_ > 0 ? noise(i) : kHalf);
    master[i] = as_float(std::copysign(kept, master[i]));
  }
}

std::uint32_t ReferenceTensor::noise(std::size_t index) const {
  const detail::NoiseKey key = detail::noise_key(config_.seed, name_hash_, t_);
  return static_cast<std::uint32_t>(index * key.multiplier + key.offset);
}

void ReferenceTensor::store_blocks(Floats& values, DType dtype, bool raised) const {
  for (std::size_t begin = 0; begin < values.size(); begin += kBlock) {
    const std::size_t end = std::min(begin + kBlock, values.size());
    const double amax = amax_of(values, begin, end);
    if (amax == 0) continue;
    const double scale = std::min(scale_to_fit(amax, largest_value(dtype)), 0x1p100);
    for (std::size_t i = begin; i < end; ++i) {
      double x = values[i] * scale;
      if (raised) x = std::max(x, std::ldexp(1.0, detail::format_of(dtype).min_exponent));
      if (t_ > 0 && x != 0) x = round_in_block(dtype, x, noise(i));
      values[i] = static_cast<float>(nearest(dtype, x) / scale);
    }
  }
}

void ReferenceTensor::store_master() {
  if (weight_type_ != DType::f32 && state_ == StatePrecision::minimal) return round_in_place();
  const int bits = detail::format_of(weight_type_).bits;
  if (state_ == StatePrecision::compact) {
    if (bits == 8) store_integers();
    if (bits == 16) store_with_one_more_byte();
  } else if (bits == 8 && state_ != StatePrecision::fp32) {
    store_blocks(master, DType::f16, false);
  }
  if (weight_type_ == DType::f16 && state_ == StatePrecision::lean) {
    for (float& x : master)
      x = static_cast<float>(std::ldexp(std::nearbyint(std::ldexp(double{x}, 39)), -39)) + 0.0F;
  }
  cast_weight();
}

void ReferenceTensor::cast_weight() {
  const double amax = amax_of(master, 0, master.size());
  const bool scaled = detail::format_of(weight_type_).bits == 8 && amax != 0;
  const double scale = scaled ? scale_to_fit(amax, largest_value(weight_type_)) : 1;
  const bool ties_away = (weight_type_ == DType::bf16 && state_ == StatePrecision::lean) ||
                         (detail::format_of(weight_type_).bits == 16 && state_ == StatePrecision::compact);
  weight = master;
  for (float& x : weight) {
    const double step = ties_away ? step_at(weight_type_, std::abs(x)) : 0;
    x = static_cast<float>(ties_away ? std::round(x / step) * step
                                     : nearest(weight_type_, x * scale) / scale);
  }
}

void ReferenceTensor::round_in_place() {
  const double amax = amax_of(master, 0, master.size());
  const double limit = largest_value(weight_type_);
  const double last_scale = scale_in_place_;
  const bool has_room = amax * last_scale <= limit / 2 && amax * last_scale > limit / 8;
  if (detail::format_of(weight_type_).bits == 8 && !has_room) scale_in_place_ = scale_to_fit(amax, limit / 2);
  const double scale = t_ == 0 ? scale_in_place_ : last_scale;
  for (std::size_t i = 0; i < master.size(); ++i) {
    double x = std::clamp(master[i] * scale, -limit, limit);
    if (t_ > 0) {
      std::uint32_t bits = noise(i);
      bits = (bits ^ bits >> 16) * 0x7FEB352D;
      bits = (bits ^ bits >> 15) * 0x846CA68B;
      x = truncate_with_noise(weight_type_, x, step_at(weight_type_, std::abs(x)), bits);
    }
    master[i] = static_cast<float>(nearest(weight_type_, x) / scale);
  }
  weight = master;
}

double reference_norm(const std::vector<Floats>& gradients) {
  long double total = 0;
  for (const Floats& gradient : gradients) {
    for (std::size_t begin = 0; begin < gradient.size(); begin += kBlock) {
      std::array<float, 32> partial{};
      for (std::size_t i = begin; i < std::min(begin + kBlock, gradient.size()); ++i) {
        partial[i % 32] = std::fma(gradient[i], gradient[i], partial[i % 32]);
      }
      for (std::size_t count = 16; count > 0; count /= 2) {
        for (std::size_t i = 0; i < count; ++i) partial[i] = partial[2 * i] + partial[2 * i + 1];
      }
      total += partial[0];
    }
  }
  return std::sqrt(static_cast<double>(total));
}

}  // namespace fp8opt::test
