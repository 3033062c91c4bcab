// libtorch's own threads. Its OpenMP runtime may not be the library's, and its idle threads would then spin
// on the cores that a step needs.
#pragma once

#include <ATen/TensorIterator.h>
#include <torch/types.h>

#include <cstdint>
#include <functional>

namespace fp8opt::detail {

// Unlike an iterator's loop, at::parallel_for is inline, and so serial in a program compiled without OpenMP.
inline void run_on_torch_threads(int threads, const std::function<void()>& work) {
  const at::Tensor one_for_each = at::empty({threads}, at::TensorOptions(at::kByte));
  const auto loop = [&](char** /*data*/, const std::int64_t* /*strides*/, std::int64_t /*inner*/,
                        std::int64_t /*outer*/) { work(); };
  at::TensorIteratorConfig().add_input(one_for_each).build().for_each(loop, /*grain_size=*/1);
}

}  // namespace fp8opt::detail
