// Muon's matrix products, lent by a Python object as fp8opt/torch/_products.py has it.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <map>

#include "fp8opt/products.h"
#include "python/native/memory.h"

namespace fp8opt::python {

// It is made with the GIL, and is called and let go without.
class PythonProducts final : public MatrixProducts {
 public:
  explicit PythonProducts(nb::object lender);
  PythonProducts(const PythonProducts&) = delete;
  PythonProducts& operator=(const PythonProducts&) = delete;
  ~PythonProducts() override;

  bool prefers_bf16() const override { return prefers_bf16_; }
  void multiply(const Product& product, void* stream) override;

  // A KeyboardInterrupt or a SystemExit would leave half a step, so it waits for this call after the step.
  void throw_postponed();

 private:
  using Key = std::array<std::int64_t, 23>;  // every field of a Product

  static Key key_of(const Product& product);
  nb::object prepare(const Product& product) const;

  nb::object lender_;
  bool prefers_bf16_;
  std::map<Key, nb::object> calls_;
  std::exception_ptr postponed_;
};

}  // namespace fp8opt::python
