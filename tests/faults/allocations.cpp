#include "tests/faults/allocations.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace fp8opt::test {

Countdown& failing_allocations() {
  static Countdown countdown;
  return countdown;
}

namespace {

void* allocate(std::size_t bytes, std::align_val_t alignment = std::align_val_t{alignof(std::max_align_t)}) {
  void* memory = nullptr;
  const bool fails = !Immunity::is_held && failing_allocations().strikes();
  const std::size_t multiple = std::max(static_cast<std::size_t>(alignment), sizeof memory);
  if (fails || posix_memalign(&memory, multiple, std::max<std::size_t>(bytes, 1)) != 0)
    throw std::bad_alloc();
  return memory;
}

void* allocate_or_null(std::size_t bytes) {
  try {
    return allocate(bytes);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

[[gnu::noinline]] void release(void* memory) { std::free(memory); }

}  // namespace
}  // namespace fp8opt::test

// Every form is here, because a sanitizer would otherwise supply the rest, and find them mismatched.
void* operator new(std::size_t bytes) { return fp8opt::test::allocate(bytes); }
void* operator new[](std::size_t bytes) { return fp8opt::test::allocate(bytes); }
void* operator new(std::size_t bytes, std::align_val_t to) { return fp8opt::test::allocate(bytes, to); }
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return fp8opt::test::allocate_or_null(bytes);
}
void operator delete(void* memory) noexcept { fp8opt::test::release(memory); }
void operator delete[](void* memory) noexcept { fp8opt::test::release(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { fp8opt::test::release(memory); }
void operator delete[](void* memory, std::size_t /*bytes*/) noexcept { fp8opt::test::release(memory); }
void operator delete(void* memory, std::align_val_t /*to*/) noexcept { fp8opt::test::release(memory); }
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*to*/) noexcept {
  fp8opt::test::release(memory);
}
