// Adam and AdamW in every state, for a matrix, one element at a time, on the tests' own codec.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/config.h"

namespace fp8opt::test {

class ReferenceTensor {
 public:
  ReferenceTensor(const std::string& name, const std::vector<float>& initial, DType weight_type,
                  const Config& config);

  void update(const std::vector<float>& gradient, float factor);

  std::vector<float> weight;  // decoded
  std::vector<float> master;
  std::vector<float> m;
  std::vector<float> v;

 private:
  std::uint32_t noise(std::size_t index) const;
  void store_blocks(std::vector<float>& values, DType dtype, bool raised) const;
  float decayed_gradient(float gradient, std::size_t index) const;
  float decayed_direction(float direction, std::size_t index) const;
  void update_compact(const std::vector<float>& gradient, float factor);
  void store_integers();
  void store_with_one_more_byte();
  void store_master();
  void round_in_place();
  void cast_weight();

  Config config_;
  DType weight_type_;
  StatePrecision state_;
  std::uint64_t name_hash_;
  std::int64_t t_ = 0;
  double scale_in_place_ = 1;

  // The compact state's m is count * unit * (root + offset).
  std::vector<float> counts_;
  std::vector<float> units_;
  std::vector<float> roots_;
  float offset_ = 0;
};

// Summed in the order that every backend follows.
double reference_norm(const std::vector<std::vector<float>>& gradients);

}  // namespace fp8opt::test
