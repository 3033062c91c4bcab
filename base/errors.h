// The library's own kinds of failure, which callers see as the public ones.
#pragma once

#include <new>

#include "fp8opt/error.h"

namespace fp8opt::detail {

// A writer replaced or removed a checkpoint under its reader. That is no damage, and the reader starts again.
class ReplacedError : public IoError {
 public:
  using IoError::IoError;
};

// Made in advance, so that throwing a copy needs no memory.
inline const DeviceError kOutOfMemory("out of host memory");

// For a public call, which throws nothing of its own but an Error.
template <class Call>
auto naming_out_of_memory(const Call& call) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    throw DeviceError(kOutOfMemory);
  }
}

// For logging in a destructor, or after work that has succeeded and must not fail now.
template <class Call>
void unless_out_of_memory(const Call& call) {
  try {
    call();
  } catch (const std::bad_alloc&) {
    return;
  }
}

}  // namespace fp8opt::detail
