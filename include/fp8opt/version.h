// The version of these headers, for C and C++. fp8opt_version() in c.h gives that of the library in use.
#ifndef FP8OPT_VERSION_H
#define FP8OPT_VERSION_H

// NOLINTBEGIN(modernize-macro-to-enum): they are for #if
#define FP8OPT_VERSION_MAJOR 1
#define FP8OPT_VERSION_MINOR 1
#define FP8OPT_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

// 10203 for 1.2.3.
#define FP8OPT_VERSION (FP8OPT_VERSION_MAJOR * 10000 + FP8OPT_VERSION_MINOR * 100 + FP8OPT_VERSION_PATCH)

#endif
