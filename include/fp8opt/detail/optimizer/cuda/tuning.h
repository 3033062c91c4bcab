// The constants that decide a step's speed and none of its bits. The GPU kit's sweep tries other values.
// These come from the machine code's registers and accesses, and have not been timed on a GPU.
#pragma once

// Elements in a chunk, which is the work of one block of threads in the update.
#ifndef FP8OPT_TUNE_CHUNK
#define FP8OPT_TUNE_CHUNK 8192
#endif

// Threads in a block of the update, and the blocks that share a multiprocessor's registers.
#ifndef FP8OPT_TUNE_THREADS
#define FP8OPT_TUNE_THREADS 128
#endif
#ifndef FP8OPT_TUNE_RESIDENT
#define FP8OPT_TUNE_RESIDENT 4
#endif

// The elements that a thread of the update holds at once (8 or 16), and how many of them are consecutive.
// With 8 elements, six blocks are resident without a spill, but each element takes more instructions. A piece
// of 16 leaves the sectors of 16-bit arrays half written. A state with an fp32 array always has pieces of 4.
#ifndef FP8OPT_TUNE_ELEMENTS
#define FP8OPT_TUNE_ELEMENTS 16
#endif
#ifndef FP8OPT_TUNE_PIECE
#define FP8OPT_TUNE_PIECE 8
#endif

// 0 sends every layout through the general loop.
#ifndef FP8OPT_TUNE_STRAIGHT
#define FP8OPT_TUNE_STRAIGHT 1
#endif

// 1 makes each round of the update ask the L2 cache for the next round's elements.
#ifndef FP8OPT_TUNE_PREFETCH
#define FP8OPT_TUNE_PREFETCH 0
#endif

// The blocks of the norm that share a multiprocessor.
#ifndef FP8OPT_TUNE_NORM_RESIDENT
#define FP8OPT_TUNE_NORM_RESIDENT 3
#endif
