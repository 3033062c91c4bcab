#include "tests/runtime/streams.h"

#include <cmath>
#include <vector>

#include "tests/support/model.h"

namespace fp8opt::test {

double stream_error(StatePrecision state, const GradientStream& stream) {
  constexpr int kSteps = 1000;
  constexpr std::int64_t kSize = 8192;
  const std::vector<float> start =
      stream.starts_at_one ? std::vector<float>(kSize, 1) : gaussian(kSize, 1, 0.02);
  const std::vector<float> drift = gaussian(kSize, 2, 0.2);
  std::vector<float> magnitude = gaussian(kSize, 3, stream.spread);
  for (float& value : magnitude) value = 1e-3F * std::exp(value);
  // Each step reads these at its own random offset, which is much quicker than drawing afresh.
  const std::vector<float> noise = gaussian(33 * kSize, 4);
  const std::vector<float> chance = uniform(33 * kSize, 5);
  const std::vector<float> offsets = uniform(kSteps, 6);

  Model model{{.initial = start, .weight = stream.weight}};
  model[0].parameter.shape = {2, kSize / 2};
  FP8Optimizer optimizer =
      model.optimizer({.optimizer = {{.beta1 = stream.beta1, .beta2 = stream.beta2}},
                       .state = state,
                       .gradients = stream.held ? GradientMode::held : GradientMode::borrowed,
                       .held_dtype = stream.held.value_or(DType::f16)});
  std::vector<double> w(start.begin(), start.end());
  std::vector<double> m(kSize);
  std::vector<double> v(kSize);
  std::vector<float> gradient(kSize);
  for (int t = 1; t <= kSteps; ++t) {
    const auto offset = static_cast<std::int64_t>(offsets[t - 1] * 32 * kSize);
    const double lr = stream.rate_at(t);
    const double bias1 = 1 - std::pow(stream.beta1, t);
    const double bias2 = 1 - std::pow(stream.beta2, t);
    for (std::int64_t i = 0; i < kSize; ++i) {
      const float factor = stream.factor_at ? stream.factor_at(t, i, chance[offset + i]) : 1;
      const double g = gradient[i] = factor * magnitude[i] * (drift[i] + noise[offset + i]);
      m[i] = stream.beta1 * m[i] + (1 - stream.beta1) * g;
      v[i] = stream.beta2 * v[i] + (1 - stream.beta2) * g * g;
      w[i] -= lr * m[i] / bias1 / (std::sqrt(v[i] / bias2) + 1e-8);
    }
    model[0].grad.write(gradient);
    if (stream.held) optimizer.take_grad("w", model[0].grad.view());
    optimizer.set_lr(lr);
    optimizer.step();
  }
  return displacement_error(start, optimizer.read_master("w"), {w.begin(), w.end()});
}

}  // namespace fp8opt::test
