// Small models under Muon, and the reference in float64 that follows one of their matrices.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "fp8opt/detail/tensor/tensor_ref.h"
#include "tests/support/model.h"
#include "tests/support/products.h"
#include "tests/support/reference_muon.h"

namespace fp8opt::test {

using MuonFloats = std::vector<float>;
using MuonShape = std::vector<std::int64_t>;

inline constexpr double kExactMuonError = 1e-3;

inline Config muon_config(StatePrecision state = StatePrecision::fp32) {
  Config config{.optimizer = {{.lr = 0.02}, OptimizerType::muon}};
  config.state = state;
  return config;
}

inline Model shaped_model(const std::vector<std::pair<std::string, MuonShape>>& shapes,
                          DType weight = DType::f32, const Context& context = with_products()) {
  std::vector<TensorSpec> specs;
  specs.reserve(shapes.size());
  for (const auto& [name, shape] : shapes)
    specs.push_back({name, gaussian(detail::element_count(shape, name), specs.size(), 0.02), weight});
  Model model(specs, context);
  for (std::size_t index = 0; index < shapes.size(); ++index)
    model[index].parameter.shape = shapes[index].second;
  return model;
}

// Rows and columns of unlike sizes, and a part that stays from step to step, as real gradients have.
inline MuonFloats uneven_gradient(std::int64_t size, std::int64_t cols, int step) {
  MuonFloats values = gaussian(size, 1000 + step);
  const MuonFloats lasting = gaussian(size, 999);
  for (std::int64_t i = 0; i < size; ++i)
    values[i] = (values[i] + 0.3F * lasting[i]) / static_cast<float>((1 + i / cols % 7) * (1 + i % cols % 3));
  return values;
}

inline void write_uneven(Model& model, int step, float factor = 1) {
  for (std::size_t index = 0; index < model.size(); ++index) {
    const MuonShape& shape = model[index].parameter.shape;
    MuonFloats values = uneven_gradient(detail::element_count(shape, "it"), shape.back(), step + 50 * index);
    for (float& value : values) value *= factor;
    model[index].grad.write(values);
  }
}

// One matrix inside a tensor, by the index that each of its elements has there.
struct Followed {
  Followed(Model& model, std::int64_t rows, std::int64_t cols,
           std::function<std::int64_t(std::int64_t)> index = std::identity())
      : index_of(std::move(index)),
        size(rows * cols),
        start(pick(model[0].initial.read())),
        reference{rows, cols, {start.begin(), start.end()}} {
    reference.scale = std::sqrt(std::max(1.0, static_cast<double>(rows) / static_cast<double>(cols)));
  }

  MuonFloats pick(const MuonFloats& all) const {
    MuonFloats values(size);
    for (std::int64_t i = 0; i < size; ++i) values[i] = all.at(index_of(i));
    return values;
  }
  double error(const FP8Optimizer& optimizer) const {
    return displacement_error(start, pick(optimizer.read_master("w")), reference.weights());
  }

  std::function<std::int64_t(std::int64_t)> index_of;
  std::int64_t size;
  MuonFloats start;
  ReferenceMuon reference;
};

inline Config splitting(std::vector<std::int64_t> sizes) {
  Config config = muon_config();
  config.groups = {{.name = "qkv", .patterns = {"w"}, .split = std::move(sizes)}};
  return config;
}

}  // namespace fp8opt::test
