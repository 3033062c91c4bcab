// The products that are lent to Muon.
#include <gtest/gtest.h>

#include <cmath>

#include "fp8opt/fp8opt.h"
#include "tests/layers/support/harness.h"
#include "tests/layers/support/integer_product.h"
#include "tests/support/errors.h"
#include "tests/support/forked.h"

// Null under another BLAS.
extern "C" __attribute__((weak)) void openblas_set_num_threads(int threads);
extern "C" __attribute__((weak)) int openblas_get_num_threads();

namespace fp8opt::test {
namespace {

class BlasThreadCount {
 public:
  explicit BlasThreadCount(int threads) {
    if (openblas_set_num_threads == nullptr) return;
    before_ = openblas_get_num_threads();
    openblas_set_num_threads(threads);
  }
  ~BlasThreadCount() {
    if (before_ != 0) openblas_set_num_threads(before_);
  }

 private:
  int before_ = 0;
};

void expect_exact(MatrixProducts& products, const MatrixProducts::Product& wanted, std::int64_t offset = 0) {
  const IntegerProduct integers(wanted);
  const auto upload = [&](const std::vector<double>& values, std::int64_t start) {
    Dense row(1, std::ssize(values));
    row.values = values;
    return DeviceMatrix(row, wanted.dtype, start);
  };
  const DeviceMatrix left = upload(integers.left, offset), right = upload(integers.right, 0);
  const DeviceMatrix addend = upload(integers.addend, offset), result = upload(integers.result, 0);
  products.multiply(integers.at(left.view().data, right.view().data, addend.view().data, result.view().data),
                    test_context().stream);
  EXPECT_EQ(result.read().values, integers.expected)
      << wanted.count << " matrices, beta " << wanted.beta << ", transposed " << wanted.left.transposed
      << wanted.right.transposed;
}

// The second offset would break a kernel that was chosen for the first.
TEST(LentProducts, AreExactOnIntegersAndWriteOnlyTheResult) {
  const auto products = matrix_products(test_context());
  for (const DType dtype : {DType::f32, DType::bf16}) {
    if (dtype == DType::bf16 && !products->prefers_bf16()) continue;
    for (const auto& wanted : product_cases(dtype, 5, 13, 21)) {
      for (const std::int64_t offset : {0, 1}) expect_exact(*products, wanted, offset);
    }
  }
}

TEST(LentProducts, CoverAResultOfSeveralPatchesWhoeverHasTheThreads) {
  CPU_ONLY();
  for (const int threads : {1, 2}) {
    const BlasThreadCount count(threads);
    for (const auto& wanted : product_cases(DType::f32, 259, 261, 2))
      expect_exact(*matrix_products({.threads = 2}), wanted);
  }
}

std::vector<float> random_square(const Context& context) {
  constexpr std::int64_t kSide = 300;
  const std::vector<double> values = random_matrix(kSide, kSide, 0).values;
  std::vector<float> x(values.begin(), values.end()), square(x.size());
  const MatrixProducts::Matrices operand{x.data(), kSide};
  matrix_products(context)->multiply({.rows = kSide,
                                      .cols = kSide,
                                      .depth = kSide,
                                      .left = operand,
                                      .right = operand,
                                      .result = {square.data(), kSide}},
                                     nullptr);
  return square;
}

TEST(LentProducts, GiveTheSameBitsOnAnyThreadsAndInAForkedChild) {
  CPU_ONLY();
  const BlasThreadCount count(1);
  const std::vector<float> expected = random_square({.threads = 1});
  EXPECT_EQ(random_square({.threads = 3}), expected);
  EXPECT_TRUE(passes_in_a_child([&] { EXPECT_EQ(random_square({.threads = 3}), expected); }));

  int calls = 0;
  const auto own_pool = [&](int /*threads*/, const std::function<void()>& work) {
    ++calls;
    work();
  };
  EXPECT_EQ(random_square({.threads = 3, .run_on_threads = own_pool}), expected);
  EXPECT_EQ(calls, 1);
}

TEST(LentProducts, LeaveTheParentsPoolAloneInAForkedChild) {
  CPU_ONLY();
  const BlasThreadCount count(1);
  const auto lost_pool = [](int /*threads*/, const std::function<void()>& /*work*/) {};
  const auto products = matrix_products({.threads = 2, .run_on_threads = lost_pool});
  EXPECT_TRUE(passes_in_a_child([&] {
    float factors[] = {3, 5};
    float squares[] = {0, 0};
    products->multiply({.count = 2,
                        .rows = 1,
                        .cols = 1,
                        .depth = 1,
                        .left = {factors, 1, 1},
                        .right = {factors, 1, 1},
                        .result = {squares, 1, 1}},
                       nullptr);
    EXPECT_EQ(squares[0], 9);
    EXPECT_EQ(squares[1], 25);
  }));
}

TEST(LentProducts, RefuseATypeThatTheyLack) {
  const auto multiply = [] { matrix_products(test_context())->multiply({.dtype = DType::f16}, nullptr); };
  EXPECT_TRUE(throws_naming(multiply, {"multiplies only f32", "was given f16"}));
}

// The iteration acts on each singular value alone, and those of a diagonal matrix are its elements.
TEST(LentProducts, LetMuonTakeAStep) {
  constexpr std::int64_t kRows = 3, kCols = 8;
  const double diagonal[] = {2.0 / 7, -3.0 / 7, 6.0 / 7};  // of norm 1
  Dense gradient(kRows, kCols), expected(kRows, kCols);
  for (std::int64_t i = 0; i < kRows; ++i) {
    double x = gradient.at(i, i) = diagonal[i];
    for (int step = 0; step < 5; ++step) x = 3.4445 * x - 4.7750 * std::pow(x, 3) + 2.0315 * std::pow(x, 5);
    expected.at(i, i) = -0.5 * x;
  }
  const DeviceMatrix weight({kRows, kCols}), grad(gradient);
  Config config{.state = StatePrecision::fp32};
  config.optimizer.type = OptimizerType::muon;
  config.optimizer.lr = 0.5;
  config.muon.fp32_products = true;
  Context context = test_context();
  context.products = matrix_products(context);
  FP8Optimizer optimizer({{"w", {kRows, kCols}, weight.view(), grad.view()}}, config, context);
  optimizer.step();
  EXPECT_TRUE(is_near(weight.read(), expected, 1e-4));
}

}  // namespace
}  // namespace fp8opt::test
