// A whole cast on any backend, between borrowed tensors: amax, scale, codes. Nothing here waits but `save`.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/communicator.h"
#include "fp8opt/detail/tensor/scales.h"
#include "tensor/device.h"

namespace fp8opt::detail {

// Those over whom an amax is reduced. Null for none.
struct AmaxRanks {
  Communicator* communicator = nullptr;
  void* stream = nullptr;
};

struct QuantizeOptions {
  Arrangement arrangement{};        // matrix_rows is taken from the destination
  std::optional<NoiseKey> noise{};  // rounds stochastically
  AmaxRanks ranks{};                // of a current scale; a delayed one is reduced by `advance`
  bool record = true;               // whether a delayed cast records its amax
};

class Quantizer {
 public:
  // With `delayed`, every cast takes the scale that the last `advance` chose, at first 1. Without, each cast
  // fits its own. An `amax_target` of 0 is default_amax_target. Settings out of range are an ArgumentError.
  explicit Quantizer(std::shared_ptr<Device> device, std::optional<DelayedScaling> delayed = {},
                     float amax_target = 0);

  // Writes the destination's codes, block scales and scale_inv, if it has one. The shapes may differ from
  // call to call. An empty tensor still takes part in the reduction.
  void quantize(const TensorRef& source, const TensorRef& destination, const QuantizeOptions& options = {});

  // Delayed scaling: records an amax without a cast.
  void record(const TensorRef& source) { measure(source, {}); }

  // Delayed scaling: adds the largest amax since the last call to the history, and chooses the next scale.
  void advance(DType dtype, AmaxRanks ranks = {});

  // The delayed state as bytes. Bytes of another length, or with an impossible value, are an ArgumentError.
  std::string save() const;
  void load(const std::string& bytes);
  void copy_from(const Quantizer& other);  // of the same history length

  std::size_t history_length() const { return history_.size(); }

 private:
  void measure(const TensorRef& source, Arrangement arrangement);
  void reduce(AmaxRanks ranks);
  ScaleTask task(ScaleTask::Kind kind, const TensorRef& destination) const;

  std::shared_ptr<Device> device_;
  std::optional<DelayedScaling> delayed_;
  float amax_target_;
  Buffer<ScaleState> state_;
  Buffer<float> history_;
};

}  // namespace fp8opt::detail
