// XXH3, 64 bits, seed 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

namespace fp8opt::detail {

std::uint64_t checksum_of(std::string_view bytes);

// The same, of bytes that come in pieces.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void add(const void* data, std::size_t bytes);
  // Starts again.
  std::uint64_t take();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fp8opt::detail
