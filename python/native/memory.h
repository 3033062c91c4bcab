// Memory crosses to Python as addresses, and through DLPack where PyTorch has to see it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

namespace fp8opt::python {

namespace nb = nanobind;

inline constexpr int kCpu = -1;  // in the place of a GPU's number

template <class T>
T* pointer_at(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): that is how PyTorch gives it
}

inline std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

using ByteTensor = nb::ndarray<nb::pytorch, std::uint8_t, nb::ndim<1>>;

// A tensor over this memory, which keeps `owner` alive.
inline ByteTensor view_bytes(std::uintptr_t address, std::size_t bytes, int device, nb::handle owner) {
  const int kind = device == kCpu ? nb::device::cpu::value : nb::device::cuda::value;
  return {pointer_at<void>(address), {bytes}, owner, {}, nb::dtype<std::uint8_t>(), kind,
          std::max(device, 0)};
}

}  // namespace fp8opt::python
