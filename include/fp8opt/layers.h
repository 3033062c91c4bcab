// Linear products under a precision recipe, on borrowed buffers. The CMake target is fp8opt::layers.
// Matrices are row-major and lie in the backend's memory. On a GPU, calls are queued on the stream.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/detail/macros.h"
#include "fp8opt/products.h"
#include "fp8opt/recipe.h"
#include "fp8opt/tensor.h"
#include "fp8opt/throughput.h"

namespace fp8opt {

namespace detail {
class Workspace;
class ParallelLinear;
}  // namespace detail

// BLAS or cuBLASLt for Muon: `context.products = matrix_products(context)`. On a GPU they have a
// workspace, so optimizers on different streams or threads each need their own.
FP8OPT_API std::shared_ptr<MatrixProducts> matrix_products(const Context& context = {});

// The scratch memory and BLAS handle that a model's layers share. Copies are the same workspace, which lives
// as long as a layer uses it. One thread at a time may call those layers.
//
// On the CPU, the layers spread fixed parts of each product over the Context's threads if OpenBLAS has only
// one, and the bits do not depend on their number. On a GPU a call waits only when the workspace has to grow,
// and cannot be captured in a graph. If cuBLASLt lacks a kernel, the product is made more slowly in fp32,
// with one warning.
class FP8OPT_API LayerWorkspace {
 public:
  explicit LayerWorkspace(const Context& context = {});

  // Every product of its layers is counted here. Add the model's other operations, and reset it.
  FlopCounter& flops() const;
  // The scratch memory grows to what the largest call needs.
  std::int64_t bytes() const;

 private:
  friend class Linear;
  std::shared_ptr<detail::Workspace> workspace_;
};

// Megatron's two ways to split a layer over ranks. Partial sums travel and add up in fp32, and a scale for a
// whole tensor takes the largest amax of the ranks.
enum class Split : std::uint8_t {
  none,
  column,  // a rank has 1/N of the output features, and so of the weight's rows and of the bias
  row,     // a rank has 1/N of the input features, and so of the weight's columns; each has the whole bias
};

struct TensorParallel {
  Split split = Split::none;
  std::shared_ptr<Communicator> ranks;
  // The side whose features are not split, a column layer's input or a row layer's output, has 1/N of the
  // tokens on each rank, instead of a copy of them all.
  bool sequence_parallel = false;
};

struct LinearOptions {
  std::string name;  // for messages, and to give each layer its own rounding noise

  // Of the whole layer, however it is split.
  std::int64_t in_features = 0;
  std::int64_t out_features = 0;

  Recipe recipe;
  bool low_precision = true;  // false keeps this layer's products in recipe.dtype(); see LayerPolicy
  std::uint64_t seed = 0;     // of stochastic rounding
  TensorParallel parallel;
};

// A weight that is not yet in the recipe's format is cast to it on each call. Give an MXFP8 weight its
// transposed copy, or the input's gradient rounds it twice. On a GPU a low-precision weight has to be aligned
// to 16 bytes.
struct LinearWeights {
  TensorView weight;      // [out, in]
  TensorView transposed;  // optional, [in, out], as Parameter::transposed
  TensorView bias;        // optional, [out]
};

// Each is optional.
struct LinearGrads {
  TensorView weight;
  TensorView bias;
  bool accumulate = true;  // false overwrites them
};

// `y = x * weight^T + bias`, where x and dx are [tokens, in], and y and dy are [tokens, out]. `tokens` counts
// those of all the ranks. Operands are rounded to the recipe's formats, sums are taken in fp32, and the
// result is rounded once. Activations, biases and gradients may be f32, bf16 or f16. An f16 result overflows
// to infinity, and a dy that is not finite makes every gradient so, which lets the optimizer see both.
class FP8OPT_API Linear {
 public:
  Linear(const LayerWorkspace& workspace, const LinearOptions& options);
  Linear(Linear&&) noexcept;
  Linear& operator=(Linear&&) noexcept;
  ~Linear();

  // It keeps nothing and changes no state, so validation and recomputation leave training as it was.
  void forward(std::int64_t tokens, const TensorView& x, const LinearWeights& weights, const TensorView& y);

  // Overwrites dx, which is optional too. It also advances delayed scaling and stochastic rounding.
  void backward(std::int64_t tokens, const TensorView& x, const LinearWeights& weights, const TensorView& dy,
                const TensorView& dx, const LinearGrads& grads);

  // What backward() advances, for SaveOptions::rank_data. A refused state changes nothing.
  std::string save_state() const;
  void load_state(const std::string& bytes);

 private:
  friend class GroupedLinear;
  std::unique_ptr<detail::ParallelLinear> layer_;
};

// Rows sorted by group. Each group starts on a multiple of `alignment` rows. The rows that pad it are ignored
// in inputs, and zero in results.
struct TokenGroups {
  std::vector<std::int64_t> counts;  // in host memory; 0 is fine
  std::int64_t alignment = 1;
};

// A layer for each expert, all of one shape, over one matrix of tokens.
class FP8OPT_API GroupedLinear {
 public:
  GroupedLinear(const LayerWorkspace& workspace, const LinearOptions& options, std::int64_t groups);

  // The vectors have an entry for each group.
  void forward(const TokenGroups& tokens, const TensorView& x, const std::vector<LinearWeights>& weights,
               const TensorView& y);
  void backward(const TokenGroups& tokens, const TensorView& x, const std::vector<LinearWeights>& weights,
                const TensorView& dy, const TensorView& dx, const std::vector<LinearGrads>& grads);

  // For its state.
  Linear& group(std::int64_t index);

 private:
  std::vector<Linear> groups_;
};

}  // namespace fp8opt
