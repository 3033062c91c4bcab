// The threads of a Context that lends none. The library takes OpenMP's, and nothing else in it calls that
// runtime, so a program that defines these two itself links none.
#pragma once

#include <functional>

namespace fp8opt::detail {

int default_thread_count();

// As Context::run_on_threads.
void run_on_default_threads(int threads, const std::function<void()>& work);

}  // namespace fp8opt::detail
