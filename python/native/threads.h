// A second OpenMP runtime would spin on the cores that PyTorch's needs, so the extension borrows that one.
#pragma once

#include <cstdint>
#include <functional>

namespace fp8opt::python {

// `gomp_parallel` is the address of GOMP_parallel, which GNU's, LLVM's and Intel's runtimes all have. With
// none, the threads are the extension's own.
void run_on_team(std::uintptr_t gomp_parallel, int threads, const std::function<void()>& work);

}  // namespace fp8opt::python
