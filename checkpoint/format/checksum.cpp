#include "checkpoint/format/checksum.h"

#include <xxhash.h>

namespace fp8opt::detail {

struct Checksum::State {
  XXH3_state_t hash;
};

std::uint64_t checksum_of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::add(const void* data, std::size_t bytes) {
  if (bytes != 0) XXH3_64bits_update(&state_->hash, data, bytes);
}

std::uint64_t Checksum::take() {
  const std::uint64_t value = XXH3_64bits_digest(&state_->hash);
  XXH3_64bits_reset(&state_->hash);
  return value;
}

}  // namespace fp8opt::detail
