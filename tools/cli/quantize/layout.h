// How a weight and its scales are named and shaped in a safetensors file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/format/safetensors.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/recipe.h"

namespace fp8opt::cli {

using Shape = std::vector<std::int64_t>;

struct WeightLayout {
  TensorFormat format;
  bool for_transformers = false;  // the scales have the names that its loaders look for

  // Of the blocks that block_128x128 is stored in. A smaller one repeats the scales, and changes no value.
  int block_side = 128;

  // What a stored block scale covers. A scale of 16x16 NVFP4 is repeated for each of its rows.
  detail::BlockShape stored_block() const;
};

struct WeightEntries {
  detail::SafetensorsEntry codes;
  std::optional<detail::SafetensorsEntry> block_scales{};
  std::optional<detail::SafetensorsEntry> tensor_scale{};
  bool tensor_scale_divides = false;
};

// Each matrix of a stack has blocks of its own.
WeightEntries entries_for(const std::string& name, const Shape& shape, const WeightLayout& layout);

// Whole rows of one matrix, which start on a row of blocks.
struct Band {
  detail::Range elements;
  std::int64_t rows;
  std::int64_t cols;
};

// Pieces of about a million elements that cover the tensor, in order.
std::vector<Band> bands_of(const Shape& shape, Scaling scaling);

// A band's codes and scales in memory, as a tensor by itself.
struct BandCodes {
  BandCodes(const Band& band, TensorFormat format);

  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> block_scales;
  detail::TensorRef tensor;
};

}  // namespace fp8opt::cli
