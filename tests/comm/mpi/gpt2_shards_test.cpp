// The state of GPT-2 124M on each rank. It is allocated as for a load, so none of it is touched.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "runtime/runtime.h"
#include "tests/comm/support/mpi_world.h"

namespace fp8opt::test {
namespace {

class Gpt2 {
 public:
  explicit Gpt2(Scaling scaling) {
    add("wte", {50257, 768}, DType::bf16);
    add("wpe", {1024, 768}, DType::bf16);
    for (int layer = 0; layer < 12; ++layer) {
      const std::string prefix = std::to_string(layer) + ".";
      for (const auto& [name, rows, cols] :
           {std::tuple{"qkv", 2304, 768}, {"proj", 768, 768}, {"up", 3072, 768}, {"down", 768, 3072}}) {
        add(prefix + name, {rows, cols}, DType::e4m3, scaling);
        add(prefix + name + ".bias", {rows}, DType::bf16);
      }
      for (const char* name : {"ln1.w", "ln1.b", "ln2.w", "ln2.b"}) add(prefix + name, {768}, DType::f32);
    }
  }
  Gpt2(const Gpt2&) = delete;
  Gpt2& operator=(const Gpt2&) = delete;
  ~Gpt2() { munmap(memory_, kBytes); }

  std::int64_t state_bytes(int zero_stage, GradientMode mode = GradientMode::borrowed) const {
    const Context context{
        .threads = 1, .data_parallel = mpi_world(), .reduce_gradients = mode == GradientMode::held};
    return detail::Runtime(parameters_, {.zero_stage = zero_stage, .gradients = mode}, context, {},
                           detail::Start::empty)
        .store.bytes();
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{1} << 29;

  void add(std::string name, const std::vector<std::int64_t>& shape, DType dtype,
           Scaling scaling = Scaling::tensor_pow2) {
    const detail::TensorRef matrix = detail::make_ref({}, shape, name);
    TensorView weight(take(detail::code_bytes(dtype, matrix.size())), dtype, nullptr, scaling);
    if (detail::has_blocks(scaling)) {
      weight.block_scales = take(detail::block_scale_bytes(scaling, matrix.rows, matrix.cols));
    } else if (dtype == DType::e4m3) {
      weight.scale_inv = static_cast<float*>(take(sizeof(float)));
    }
    parameters_.push_back({std::move(name), shape, weight});
  }

  void* take(std::int64_t bytes) {
    return static_cast<char*>(memory_) + std::exchange(used_, used_ + detail::round_up(bytes, sizeof(float)));
  }

  void* memory_ = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::int64_t used_ = 0;
  std::vector<Parameter> parameters_;
};

TEST(Gpt2Shards, StateIsWithinTwoPercentOfAnEqualShare) {
  for (const Scaling scaling : {Scaling::tensor_pow2, Scaling::block_128x128}) {
    const Gpt2 model(scaling);
    const double share =
        static_cast<double>(model.state_bytes(1)) / static_cast<double>(model.state_bytes(0));
    EXPECT_NEAR(share * mpi_world()->size(), 1, 0.02);
    std::printf("state over an equal share, with %s: %.4f\n", std::string(detail::name_of(scaling)).c_str(),
                share * mpi_world()->size());
  }
}

// A bucket holds one matrix, whose few rows of blocks do not divide by the ranks.
TEST(Gpt2Shards, BucketsOfHeldGradientsEvenOutOneAnother) {
  const Gpt2 model(Scaling::block_128x128);
  const double share = static_cast<double>(model.state_bytes(2, GradientMode::held)) /
                       static_cast<double>(model.state_bytes(0));
  EXPECT_NEAR(share * mpi_world()->size(), 1, 0.02);
}

}  // namespace
}  // namespace fp8opt::test
