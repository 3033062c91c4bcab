// Number formats, and views of memory that the caller owns.
#pragma once

#include <cstdint>

namespace fp8opt {

// Casts round to nearest with ties to even, or for HiF8 away from zero. Formats of 8 and 4 bits saturate
// finite values. Inf and NaN stay non-finite, unlike in NVIDIA's saturating conversions, so a cast cannot
// hide an overflow.
enum class DType : std::uint8_t {
  f32,
  f16,
  bf16,
  e4m3,  // OCP "fn": largest value 448, no infinity
  e5m2,
  e2m1,   // two to a byte, the first in the low nibble
  hif8,   // HiFloat8
  ue5m3,  // unsigned; the second moment of the `lean` and `minimal` states
  i16,    // an integer; it holds the `compact` state, and no view takes it
};

// How a tensor's codes are scaled. Rows and columns are those of the tensor seen as a matrix whose columns
// are its last dimension, and blocks at its edges may be ragged. Block scales are row-major, without padding
// or swizzling, and multiply the codes. Those that you supply may be any value of their type.
//
// The rules are Transformer Engine's, and MS-AMP's for tensor_pow2. With M the format's largest value, a cast
// multiplies by M / amax, rounded down to a power of two for tensor_pow2, the block scalings, mxfp8 and
// flat_128. NVFP4 multiplies by G / b, where G = 2688 / amax of the tensor and b = E4M3(G * amax / 6) of the
// block.
enum class Scaling : std::uint8_t {
  tensor_pow2,    // scale_inv is the power of two that fits the tensor's amax
  tensor,         // scale_inv maps the amax to the format's largest value
  delayed,        // as `tensor`, from the amax of earlier steps
  block_1x128,    // a float for each block
  block_128x128,  // a float for each block
  mxfp8,          // an E8M0 byte for each 1x32 block
  nvfp4_1x16,     // an E4M3 byte for each block, and scale_inv
  nvfp4_16x16,    // an E4M3 byte for each block, and scale_inv
  flat_128,       // an E8M0 byte for each 128 consecutive elements, whatever the shape
};

// Borrowed memory, at any element-aligned address: value = code * block scale * *scale_inv, where a null
// scale stands for 1. On a GPU all three pointers are device pointers. Constant memory is accepted, because
// the library only reads most views.
struct TensorView {
  TensorView() = default;
  TensorView(const void* codes, DType type, const float* tensor_scale_inv = nullptr,
             Scaling scaling_kind = Scaling::tensor_pow2, const void* scales_of_blocks = nullptr)
      : data(const_cast<void*>(codes)),
        dtype(type),
        scale_inv(const_cast<float*>(tensor_scale_inv)),
        scaling(scaling_kind),
        block_scales(const_cast<void*>(scales_of_blocks)) {}

  bool empty() const { return data == nullptr; }

  void* data = nullptr;
  DType dtype = DType::f32;
  float* scale_inv = nullptr;
  Scaling scaling = Scaling::tensor_pow2;
  void* block_scales = nullptr;
};

// The settings of Scaling::delayed, which casts with the scale that earlier casts chose, and saturates what
// has outgrown it. A ScalingTensor starts at 1, and a weight at its own amax. The largest amax ignores NaN,
// but an Inf freezes the scale until it has left the history.
struct DelayedScaling {
  int margin = 0;             // powers of two of headroom, from 0 to 64
  int history_length = 1024;  // from 1 to 65536
  bool most_recent = false;   // use the newest amax, not the largest in the history
};

}  // namespace fp8opt
