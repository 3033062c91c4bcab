// A tensor of low-precision codes that owns its memory and its scales.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/detail/macros.h"
#include "fp8opt/tensor.h"

namespace fp8opt {

// These concern the scale of the whole tensor.
struct ScalingOptions {
  DelayedScaling delayed{};
  // Where the amax lands. 0 takes the format's largest value, or 15 for HiF8, whose gradients want 224.
  float amax_target = 0;
  // Takes the largest amax of the context's ranks, which must then all make the same casts.
  bool reduce_amax = false;
};

struct CastOptions {
  // Rounds stochastically, not to nearest. The same seed gives the same bits, so change it for every cast.
  std::optional<std::uint64_t> stochastic_seed{};
  // The source has this tensor's last two dimensions in the other order.
  bool transpose = false;
  // Stores NVFP4's Hadamard transform of each run of 16 along a row. A shorter last run stays as it is.
  // Reading does not undo it, but it cancels in a product whose operands both have it.
  bool hadamard = false;
  // Scaling::delayed: records the amax, but keeps the scale for the next cast, as between micro-batches.
  bool hold_scale = false;
};

// Its memory is the backend's, and so is that of every view. On a GPU the work is ordered on the context's
// stream, and only the calls that say so wait for it. One thread at a time may use a tensor.
class FP8OPT_API ScalingTensor {
 public:
  // Zeros. A format and a scaling that do not fit together are an ArgumentError.
  ScalingTensor(const std::vector<std::int64_t>& shape, DType dtype, Scaling scaling = Scaling::tensor_pow2,
                const Context& context = {}, const ScalingOptions& options = {});
  ScalingTensor(ScalingTensor&& other) noexcept;
  ScalingTensor& operator=(ScalingTensor&& other) noexcept;
  ~ScalingTensor();

  // The other side may have any format. Finite values saturate; Inf and NaN stay non-finite.
  void cast_from(const TensorView& source, const CastOptions& options = {});
  // Also writes the destination's scales, if it has any, from the present amax.
  void cast_to(const TensorView& destination) const;
  // The codes, the scales and the amax history of a tensor with the same shape, format and history length.
  void copy_from(const ScalingTensor& other);

  // For a Parameter's weight or gradient, or a matrix product. It outlives a move of the tensor.
  TensorView view() const;
  const std::vector<std::int64_t>& shape() const;
  std::size_t code_bytes() const;
  std::size_t block_scale_bytes() const;

  // These wait.
  std::vector<float> read() const;
  float amax() const;  // of the values held on this rank; not finite if one of them is not
  float scale_inv() const;

  // What delayed scaling remembers, to be kept with a checkpoint. Saving waits.
  std::string save_history() const;
  void load_history(const std::string& bytes);

 private:
  struct Storage;
  Storage& storage() const;

  std::unique_ptr<Storage> storage_;
};

}  // namespace fp8opt
