// What a rank tells the others about each of its tensors.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fp8opt/parameter.h"

namespace fp8opt::detail {

// A whole tensor, or the part of it that `place` gives. The place has passed make_placement.
struct Declaration {
  std::string name;
  std::int64_t expert = -1;
  std::vector<std::int64_t> shape;
  Place place;

  std::string settings;           // in words; all pieces of a tensor must have the same
  std::uint64_t values_hash = 0;  // of the initial values; replicas must have the same
  std::uint32_t grad_dtypes = 0;  // bit d is set if the gradient is of DType d
  bool has_tensor_scale = false;  // whether the weight's scale follows the amax of the whole tensor
  std::int64_t position = 0;      // among the rank's pieces

  const std::vector<std::int64_t>& whole_shape() const {
    return place.whole_shape.empty() ? shape : place.whole_shape;
  }
};

// "'mlp.up'", or "'mlp.up' of expert 3"
std::string tensor_text(std::string_view name, std::int64_t expert);

std::string encode_declarations(const std::vector<Declaration>& pieces);
// Throws CommunicationError if the bytes are cut short.
std::vector<Declaration> decode_declarations(std::string_view bytes);

}  // namespace fp8opt::detail
