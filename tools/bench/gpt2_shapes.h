// The tensors that the benchmarks use. The defaults are GPT-2 124M, and the first two are its embeddings.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace fp8opt::tools {

using Shape = std::vector<std::int64_t>;

inline std::vector<Shape> gpt2_shapes(std::int64_t layers = 12, std::int64_t width = 768) {
  std::vector<Shape> shapes{{50257, width}, {1024, width}, {width}, {width}};
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    shapes.insert(shapes.end(), 4, Shape{width});  // two layer norms
    for (const auto& [outputs, inputs] : {std::pair{3, 1}, {1, 1}, {4, 1}, {1, 4}}) {
      shapes.push_back({outputs * width, inputs * width});
      shapes.push_back({outputs * width});
    }
  }
  return shapes;
}

}  // namespace fp8opt::tools
