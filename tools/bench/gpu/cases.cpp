#include "tools/bench/gpu/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "optimizer/state_layout.h"

namespace fp8opt::tools {
namespace {

using detail::name_of;

TensorKind matrices_of(std::int64_t elements) {
  if (elements < (1 << 22)) return {.shape = {128, elements / 256}, .count = 2};
  return {.shape = {512, 4096}, .count = elements / (std::int64_t{512} * 4096)};
}

// Embeddings and vectors stay bf16.
std::vector<TensorKind> gpt2(DType matrices) {
  const std::vector<Shape> shapes = gpt2_shapes();
  std::vector<TensorKind> kinds{{shapes[0]}, {shapes[1]}};
  std::map<Shape, std::int64_t> counts;
  std::for_each(shapes.begin() + 2, shapes.end(), [&](const Shape& shape) { ++counts[shape]; });
  for (const auto& [shape, count] : counts) {
    kinds.push_back({shape, count, shape.size() == 2 ? matrices : DType::bf16});
  }
  return kinds;
}

}  // namespace

std::vector<Case> all_cases(std::int64_t elements) {
  std::vector<Case> cases;
  const auto add = [&](const std::string& name, DType weight, StatePrecision state = StatePrecision::fp8) {
    cases.push_back({name, {matrices_of(elements)}, state});
    cases.back().tensors[0].weight = weight;
    return cases.back().tensors.data();
  };
  for (const DType weight : {DType::bf16, DType::e4m3}) {
    for (const auto state : {StatePrecision::fp32, StatePrecision::fp8, StatePrecision::lean,
                             StatePrecision::minimal, StatePrecision::compact}) {
      add(fmt::format("state/{}/{}", name_of(state), name_of(weight)), weight, state);
    }
  }
  for (const DType weight : {DType::f32, DType::f16}) add(fmt::format("weight/{}", name_of(weight)), weight);
  for (const DType grad : {DType::f32, DType::e4m3}) {
    add(fmt::format("grad/{}", name_of(grad)), DType::e4m3)->grad = grad;
  }
  add("grad/sparse", DType::bf16)->sparse = true;
  add("compact/weight/f32", DType::f32, StatePrecision::compact);
  add("compact/grad/f32", DType::bf16, StatePrecision::compact)->grad = DType::f32;
  add("compact/grad/e4m3", DType::e4m3, StatePrecision::compact)->grad = DType::e4m3;
  add("compact/block_128x128", DType::e4m3, StatePrecision::compact)->scaling = Scaling::block_128x128;
  for (const Scaling scaling :
       {Scaling::tensor, Scaling::block_1x128, Scaling::block_128x128, Scaling::mxfp8}) {
    add(fmt::format("scaling/{}", name_of(scaling)), DType::e4m3)->scaling = scaling;
  }
  add("scaling/nvfp4_16x16", DType::e2m1)->scaling = Scaling::nvfp4_16x16;
  for (const Scaling scaling : {Scaling::tensor_pow2, Scaling::block_128x128}) {
    TensorKind* kind = add(fmt::format("transposed/{}", name_of(scaling)), DType::e4m3);
    kind->scaling = scaling;
    kind->transposed = true;
  }
  for (const DType weight : {DType::bf16, DType::e4m3}) {
    add(fmt::format("misaligned/{}", name_of(weight)), weight)->misaligned = true;
  }
  add("optimizer/lion", DType::bf16);
  cases.back().optimizer = OptimizerType::lion;

  const auto add_takers = [&](const std::string& prefix, const std::vector<TensorKind>& tensors) {
    const auto add_taker = [&](std::string_view name, GradientMode mode, DType held = DType::f16) {
      cases.push_back({fmt::format("{}/{}", prefix, name), tensors, StatePrecision::compact,
                       OptimizerType::adamw, mode, held});
    };
    add_taker("borrowed", GradientMode::borrowed);
    add_taker("e4m3", GradientMode::held, DType::e4m3);
    add_taker("f16", GradientMode::held);
    add_taker("released", GradientMode::released);
  };
  add_takers("take/large", {{.shape = {elements / 8 / 128, 128}, .count = 8}});
  if (elements >= (1 << 27)) add_takers("take/gpt2", gpt2(DType::bf16));
  for (const auto state : {StatePrecision::fp32, StatePrecision::compact}) {
    cases.push_back({.name = fmt::format("offload/{}", name_of(state)),
                     .tensors = {matrices_of(elements / 8)},
                     .state = state,
                     .offload = 1});
  }

  cases.push_back(
      {"model/small", {{.shape = {1024}, .count = std::min<std::int64_t>(10000, elements / 1024)}}});
  if (elements >= (1 << 27)) {
    for (const DType weight : {DType::bf16, DType::e4m3}) {
      cases.push_back({fmt::format("model/gpt2/{}", name_of(weight)), gpt2(weight)});
    }
  }
  return cases;
}

}  // namespace fp8opt::tools
