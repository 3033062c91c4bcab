// Runs one test body on any backend: the CPU, unless the program's main has chosen another.
#pragma once

#include <memory>
#include <vector>

#include "fp8opt/context.h"
#include "tensor/device.h"

// Starts a test, or a fixture's SetUp, that the programs for other backends should pass over.
#define CPU_ONLY() \
  if (::fp8opt::test::test_context().backend != ::fp8opt::Backend::cpu) GTEST_SKIP() << "only for the CPU"

namespace fp8opt::test {

Context test_context();
void set_test_context(const Context& context);

// An array in the memory of the context's backend.
template <class T>
detail::Buffer<T> make_buffer(const std::vector<T>& values, const Context& context = test_context()) {
  return {detail::make_device(context), values, "test data"};
}

}  // namespace fp8opt::test
