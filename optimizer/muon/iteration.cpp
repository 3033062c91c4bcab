// With R = X X', a step is X <- P X, where P = a + b R + d R^2. It also takes R to P R P, so several steps
// can be made on the small square matrices alone, and their product Q applied to X once: the Gram form.
#include "optimizer/muon/iteration.h"

#include <cmath>
#include <span>
#include <utility>

namespace fp8opt::detail {
namespace {

// From NVIDIA's Emerging-Optimizers. Those of Polar Express include its margin of 1.01.
constexpr Coefficients kSimple{3.4445, -4.7750, 2.0315};
constexpr Coefficients kPolishing{2, -1.5, 0.5};
constexpr Coefficients kQuintic[] = {{4.0848, -6.8946, 2.9270},
                                     {3.9505, -6.3029, 2.6377},
                                     {3.7418, -5.5913, 2.3037},
                                     {2.8769, -3.1427, 1.2046},
                                     {2.8366, -3.0525, 1.2012}};
constexpr Coefficients kPolarExpress[] = {{8.2051, -22.9019, 16.4607}, {4.0664, -2.8612, 0.5184},
                                          {3.9096, -2.8234, 0.5250},   {3.2856, -2.4153, 0.4853},
                                          {2.2779, -1.6198, 0.3985},   {1.8726, -1.2307, 0.3585},
                                          {1.8564, -1.2132, 0.3568},   {1.875, -1.25, 0.375}};

Coefficients at_or_last(std::span<const Coefficients> set, std::size_t step) {
  return set[std::min(step, set.size() - 1)];
}

Coefficients coefficients_at(const MuonConfig& muon, std::size_t step) {
  constexpr std::size_t kStepsBeforePolishing = 8;
  if (!muon.own_coefficients.empty()) return at_or_last(muon.own_coefficients, step);
  switch (muon.coefficients) {
    case MuonCoefficients::quintic: return kQuintic[step % std::size(kQuintic)];
    case MuonCoefficients::polar_express: return at_or_last(kPolarExpress, step);
    case MuonCoefficients::deepseek_v4: return step < kStepsBeforePolishing ? kSimple : kPolishing;
    case MuonCoefficients::simple: break;
  }
  return kSimple;
}

// Each step multiplies the errors of R by a^2, so R is taken from X again after so many. The Gram form saves
// little on a matrix that is nearly square.
std::size_t steps_from_one_gram(const Batch& batch) {
  const bool is_oblong = 2 * batch.shape.size() >= 3 * batch.shape.shorter() * batch.shape.shorter();
  if (!is_oblong) return 1;
  return batch.dtype == DType::f32 ? 3 : 2;
}

// A symmetric result is computed in strips of rows, each up to the diagonal. Four of them do 5/8 of the work.
// Narrow ones would be slow products, and on a GPU too many launches.
std::int64_t strip_rows(std::int64_t side, bool is_host) {
  constexpr std::int64_t kMostStrips = 4;
  constexpr std::int64_t kMultiple = 2 * Mirroring::kTile;
  const std::int64_t strips = std::clamp<std::int64_t>(side / (is_host ? 128 : 512), 1, kMostStrips);
  return round_up(ceil_div(side, strips), kMultiple);
}

std::int64_t aligned_bytes(const Batch& batch, std::int64_t elements) {
  constexpr std::int64_t kAlignment = 256;
  return round_up(code_bytes(batch.dtype, batch.count * elements), kAlignment);
}

using Matrices = MatrixProducts::Matrices;

Matrices transposed(Matrices matrices) {
  matrices.transposed = !matrices.transposed;
  return matrices;
}

}  // namespace

std::vector<Coefficients> coefficients_of(const MuonConfig& muon) {
  const bool is_long = muon.own_coefficients.empty() && muon.coefficients == MuonCoefficients::deepseek_v4;
  std::vector<Coefficients> steps(muon.steps != 0 ? muon.steps : is_long ? 10 : 5);
  for (std::size_t step = 0; step < steps.size(); ++step) steps[step] = coefficients_at(muon, step);
  return steps;
}

double scale_of(const MuonConfig& muon, MatrixShape shape) {
  const double ratio = static_cast<double>(shape.rows) / static_cast<double>(shape.cols);
  const double root_of_longer = std::sqrt(static_cast<double>(std::max(shape.rows, shape.cols)));
  switch (muon.scaling) {
    case MuonScaling::match_adamw: return muon.extra_scale * 0.2 * root_of_longer;
    case MuonScaling::spectral: return muon.extra_scale * root_of_longer;
    case MuonScaling::unit_rms: return muon.extra_scale * std::sqrt(ratio);
    case MuonScaling::shape: break;
  }
  return muon.extra_scale * std::sqrt(std::max(ratio, 1.0));
}

std::int64_t Batch::scratch_bytes() const {
  return 2 * aligned_bytes(*this, shape.size()) + 4 * aligned_bytes(*this, shape.shorter() * shape.shorter());
}

// One batch on its way. A tall X stays as it lies, and is multiplied from the right.
class Iteration::Run {
 public:
  Run(Iteration& iteration, const Batch& batch)
      : iteration_(iteration),
        batch_(batch),
        side_(batch.shape.shorter()),
        is_tall_(batch.shape.rows > batch.shape.cols),
        unused_(iteration.scratch_.data()) {}

  void* x() const { return x_.data; }

  void advance(std::span<const Coefficients> steps, double scale) {
    const std::int64_t longer = batch_.shape.size() / side_;
    const Matrices wide = is_tall_ ? transposed(x_) : x_;
    symmetric({.depth = longer, .left = wide, .right = transposed(wide), .result = r_});
    for (std::size_t step = 0; step < steps.size(); ++step) {
      const auto [a, b, d] = steps[step];
      // The last P is kept without its diagonal, which would round the rest away.
      const bool is_last = step + 1 == steps.size();
      const Matrices p = step == 0 ? q_ : p_;
      symmetric(square(r_, r_, p, d, b), is_last ? 0 : a);
      if (step != 0) {
        symmetric(square(p, q_, spare_, 1, is_last ? a : 0));
        std::swap(q_, spare_);
      }
      if (is_last) break;
      symmetric(square(p, r_, spare_));
      symmetric(square(spare_, p, r_));
    }
    const auto beta = static_cast<float>(steps.size() == 1 ? scale * steps[0][0] : 0);
    multiply({.rows = batch_.shape.rows,
              .cols = batch_.shape.cols,
              .depth = side_,
              .alpha = static_cast<float>(scale),
              .beta = beta,
              .left = is_tall_ ? x_ : q_,
              .right = is_tall_ ? q_ : x_,
              .addend = beta != 0 ? x_ : Matrices{},
              .result = next_x_});
    std::swap(x_, next_x_);
  }

 private:
  using Product = MatrixProducts::Product;

  Matrices take(std::int64_t rows, std::int64_t cols) {
    return {std::exchange(unused_, unused_ + aligned_bytes(batch_, rows * cols)), cols, rows * cols};
  }

  // result = alpha * left * right + beta * right
  Product square(Matrices left, Matrices right, Matrices result, double alpha = 1, double beta = 0) const {
    return {.depth = side_,
            .alpha = static_cast<float>(alpha),
            .beta = static_cast<float>(beta),
            .left = left,
            .right = right,
            .addend = beta != 0 ? right : Matrices{},
            .result = result};
  }

  Matrices from_row(Matrices matrices, std::int64_t row) const {
    if (matrices.data == nullptr) return matrices;
    const std::int64_t skipped = matrices.transposed ? row : row * matrices.row_stride;
    matrices.data = static_cast<std::uint8_t*>(matrices.data) + code_bytes(batch_.dtype, skipped);
    return matrices;
  }

  void symmetric(const Product& whole, double diagonal = 0) const {
    const std::int64_t strip = strip_rows(side_, iteration_.device_->is_host());
    for (std::int64_t top = 0; top < side_; top += strip) {
      Product product = whole;
      product.cols = std::min(top + strip, side_);
      product.rows = product.cols - top;
      for (Matrices* matrices : {&product.left, &product.addend, &product.result})
        *matrices = from_row(*matrices, top);
      multiply(product);
    }
    if (strip >= side_ && diagonal == 0) return;
    iteration_.passes_.mirror(
        {whole.result.data, batch_.dtype, batch_.count, side_, strip, static_cast<float>(diagonal)});
  }

  void multiply(Product product) const {
    product.dtype = batch_.dtype;
    product.count = batch_.count;
    iteration_.products_->multiply(product, iteration_.stream_);
  }

  Iteration& iteration_;
  const Batch& batch_;
  std::int64_t side_;
  bool is_tall_;
  std::uint8_t* unused_;
  Matrices x_ = take(batch_.shape.rows, batch_.shape.cols);
  Matrices next_x_ = take(batch_.shape.rows, batch_.shape.cols);
  Matrices r_ = take(side_, side_);
  Matrices p_ = take(side_, side_);
  Matrices q_ = take(side_, side_);
  Matrices spare_ = take(side_, side_);
};

Iteration::Iteration(const Context& context, std::shared_ptr<Device> device, MatrixPasses& passes,
                     std::int64_t scratch_bytes)
    : products_(context.products),
      stream_(context.stream),
      device_(std::move(device)),
      passes_(passes),
      scratch_(device_, scratch_bytes, "Muon's iteration") {}

void Iteration::run(const Batch& batch, float* matrices, std::int64_t filled) {
  const std::int64_t elements = filled * batch.shape.size();
  Run run(*this, batch);
  passes_.normalize({matrices, run.x(), batch.dtype, filled, batch.shape.size(), batch.least_norm});
  if (filled < batch.count) {
    device_->zero(static_cast<std::uint8_t*>(run.x()) + code_bytes(batch.dtype, elements),
                  code_bytes(batch.dtype, (batch.count - filled) * batch.shape.size()));
  }
  for (std::span<const Coefficients> left = batch.steps; !left.empty();) {
    const std::size_t count = std::min(steps_from_one_gram(batch), left.size());
    run.advance(left.first(count), count == left.size() ? batch.scale : 1);
    left = left.subspan(count);
  }
  const TensorRef result{.data = run.x(), .rows = 1, .cols = elements, .dtype = batch.dtype};
  device_->cast(result, float_ref(matrices, result, result.all()), result.all(), {});
}

}  // namespace fp8opt::detail
