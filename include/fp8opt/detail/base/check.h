// FP8OPT_CHECK(condition) states a precondition that only a bug in the library can break. The project's own
// sanitized builds test it, and stop as a sanitizer would. Anywhere else it is compiled, but never evaluated.
#pragma once

#if defined(FP8OPT_DEBUG_CHECKS) && !defined(__CUDACC__)
#include <cstdio>
#include <cstdlib>

#define FP8OPT_CHECK(...)                                                                                \
  ((__VA_ARGS__) ? void()                                                                                \
                 : (std::fprintf(stderr, "%s:%d: check failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__), \
                    std::abort()))
#else
#define FP8OPT_CHECK(...) static_cast<void>(sizeof(!(__VA_ARGS__)))
#endif
