// The essentials of FP8Optimizer in C99, for one process. fp8_optimizer.h says what each call does.
//
// A call that fails returns its status and leaves its outputs alone; no exception crosses this interface.
// Zero is the default of every field. The structures keep their size and layout, so other languages may
// mirror them; later versions give meaning to `reserved`, which has to be zero.
#ifndef FP8OPT_C_H
#define FP8OPT_C_H

// NOLINTBEGIN(modernize-*): this is C
#include <stddef.h>
#include <stdint.h>

#include "fp8opt/detail/macros.h"
#include "fp8opt/version.h"

#ifdef __cplusplus
extern "C" {
#endif

// The FP8OPT_VERSION that the library was built with.
FP8OPT_API int32_t fp8opt_version(void);

// One for each exception of error.h.
typedef enum {
  FP8OPT_OK = 0,
  FP8OPT_ARGUMENT_ERROR = 1,
  FP8OPT_CONFIG_ERROR = 2,
  FP8OPT_LOSS_SCALE_ERROR = 3,
  FP8OPT_CHECKPOINT_ERROR = 4,
  FP8OPT_IO_ERROR = 5,
  FP8OPT_DEVICE_ERROR = 6,
  FP8OPT_COMMUNICATION_ERROR = 7,
  FP8OPT_OTHER_ERROR = 8
} fp8opt_status;

// The message of this thread's last failure. It lasts until the next one.
FP8OPT_API const char* fp8opt_last_error(void);

// Sends the whole process's log lines to a function, which any thread may call. Null silences them. Without
// this call they go to standard output.
typedef void (*fp8opt_log_function)(int32_t is_warning, const char* line, void* user);
FP8OPT_API fp8opt_status fp8opt_log_to(fp8opt_log_function function, void* user);

// The values of DType, Scaling and SkipReason.
enum {
  FP8OPT_F32 = 0,
  FP8OPT_F16 = 1,
  FP8OPT_BF16 = 2,
  FP8OPT_E4M3 = 3,
  FP8OPT_E5M2 = 4,
  FP8OPT_E2M1 = 5,
  FP8OPT_HIF8 = 6
};
enum {
  FP8OPT_SCALING_TENSOR_POW2 = 0,
  FP8OPT_SCALING_TENSOR = 1,
  FP8OPT_SCALING_DELAYED = 2,
  FP8OPT_SCALING_BLOCK_1X128 = 3,
  FP8OPT_SCALING_BLOCK_128X128 = 4,
  FP8OPT_SCALING_MXFP8 = 5,
  FP8OPT_SCALING_NVFP4_1X16 = 6,
  FP8OPT_SCALING_NVFP4_16X16 = 7,
  FP8OPT_SCALING_FLAT_128 = 8
};
enum {
  FP8OPT_APPLIED = 0,
  FP8OPT_SKIPPED_OVERFLOW = 1,
  FP8OPT_SKIPPED_NORM_TOO_LARGE = 2,
  FP8OPT_SKIPPED_VETOED = 3,
  FP8OPT_SKIPPED_SPIKE = 4
};

// Borrowed memory: value = code * block scale * *scale_inv, where a null scale stands for 1.
typedef struct {
  void* data;
  int32_t dtype;
  int32_t scaling;
  float* scale_inv;
  void* block_scales;
  int64_t reserved[2];
} fp8opt_view;

typedef struct {
  const char* name;
  const int64_t* shape;
  size_t dimensions;
  fp8opt_view weight;
  fp8opt_view grad;        // multiplied by the loss scale; null data means no gradient
  fp8opt_view initial;     // optional first value of the master
  fp8opt_view transposed;  // optional copy of the weight
  const char* group;       // one of the configuration's groups, or null
  int32_t frozen;
  int32_t unsaved;  // leaves a frozen weight out of checkpoints
  int64_t reserved[8];
} fp8opt_parameter;

typedef struct {
  const char* config_json;      // a DeepSpeed configuration,
  const char* config_path;      // or its file; with neither, AdamW at scale 1
  const char* const* settings;  // "KEY=VALUE" texts that fill an "auto" or override a key, up to a null
  int32_t threads;
  int32_t use_cuda;
  int32_t device;
  void* stream;  // a borrowed cudaStream_t
  int64_t reserved[4];
} fp8opt_options;

typedef struct {
  int64_t step;  // counts from 1, skipped steps included
  double grad_norm;
  double clip_factor;
  double lr;
  float loss_scale;
  int32_t skip_reason;             // FP8OPT_APPLIED, which is 0, or the reason
  const char* overflow_parameter;  // empty if none; lasts until this optimizer's next report
  int64_t reserved[4];
} fp8opt_report;

typedef struct {
  const void* user_data;  // the caller's own bytes, committed with the rest
  size_t user_bytes;
  int32_t keep_last;  // above 0, the path is a run directory
  int32_t background;
  int32_t weights_only;
  int64_t reserved[4];
} fp8opt_save_options;

typedef struct {
  int32_t weights_only;
  int32_t keep_settings;
  int32_t partial;
  int64_t stage;  // above the checkpoint's, which is 1 at first, the configured schedule starts here
  int64_t reserved[3];
} fp8opt_load_options;

typedef struct {
  int64_t step;
  const void* user_data;  // lasts until this optimizer's next load
  size_t user_bytes;
  size_t left_out;       // tensors that a partial load found missing, reshaped or extra; the log names them
  int32_t weights_only;  // no moments, counters or scaler were loaded
  int64_t reserved[4];
} fp8opt_load_report;

typedef struct fp8opt_optimizer fp8opt_optimizer;

// Names and shapes are copied. Here and below, options may be null.
FP8OPT_API fp8opt_status fp8opt_create(const fp8opt_parameter* parameters, size_t count,
                                       const fp8opt_options* options, fp8opt_optimizer** optimizer);
// Takes null too.
FP8OPT_API void fp8opt_destroy(fp8opt_optimizer* optimizer);

FP8OPT_API fp8opt_status fp8opt_step(fp8opt_optimizer* optimizer);
FP8OPT_API fp8opt_status fp8opt_last_step(fp8opt_optimizer* optimizer, fp8opt_report* report);
// A step in two halves. A null report saves a GPU the wait.
FP8OPT_API fp8opt_status fp8opt_measure(fp8opt_optimizer* optimizer, fp8opt_report* report);
FP8OPT_API fp8opt_status fp8opt_apply(fp8opt_optimizer* optimizer);
FP8OPT_API fp8opt_status fp8opt_skip(fp8opt_optimizer* optimizer);

// A null view means no gradient.
FP8OPT_API fp8opt_status fp8opt_set_grad(fp8opt_optimizer* optimizer, const char* name,
                                         const fp8opt_view* grad);
FP8OPT_API fp8opt_status fp8opt_zero_grad(fp8opt_optimizer* optimizer);
// In place of fp8opt_set_grad, if the configuration's fp8opt.gradients is "held" or "released". A null view
// says that there is no gradient.
FP8OPT_API fp8opt_status fp8opt_take_grad(fp8opt_optimizer* optimizer, const char* name,
                                          const fp8opt_view* grad);

// Puts the loss into the history of the coming step, where `fp8opt doctor` looks for it.
FP8OPT_API fp8opt_status fp8opt_report_loss(fp8opt_optimizer* optimizer, float loss);

FP8OPT_API fp8opt_status fp8opt_loss_scale(fp8opt_optimizer* optimizer, float* scale);
FP8OPT_API fp8opt_status fp8opt_loss_scale_pointer(fp8opt_optimizer* optimizer, const float** scale);
FP8OPT_API fp8opt_status fp8opt_set_loss_scale(fp8opt_optimizer* optimizer, float scale);

// A null or empty group is the optimizer's own rate, to which the groups keep their configured ratio.
FP8OPT_API fp8opt_status fp8opt_lr(fp8opt_optimizer* optimizer, const char* group, double* lr);
FP8OPT_API fp8opt_status fp8opt_set_lr(fp8opt_optimizer* optimizer, const char* group, double lr);

FP8OPT_API fp8opt_status fp8opt_refresh_masters(fp8opt_optimizer* optimizer);
// Of each parameter it takes the name, the shape and the weight.
FP8OPT_API fp8opt_status fp8opt_take_weights(fp8opt_optimizer* optimizer, const fp8opt_parameter* written,
                                             size_t count);
// Decodes a slot such as "m", or the master if `slot` is null, into host memory of exactly its size.
FP8OPT_API fp8opt_status fp8opt_read(fp8opt_optimizer* optimizer, const char* name, const char* slot,
                                     float* values, size_t count);
FP8OPT_API fp8opt_status fp8opt_state_bytes(fp8opt_optimizer* optimizer, int64_t* bytes);
FP8OPT_API fp8opt_status fp8opt_gradient_bytes(fp8opt_optimizer* optimizer, int64_t* bytes);
// The text lasts until this optimizer's next summary.
FP8OPT_API fp8opt_status fp8opt_summary(fp8opt_optimizer* optimizer, const char** text);

FP8OPT_API fp8opt_status fp8opt_save(fp8opt_optimizer* optimizer, const char* path,
                                     const fp8opt_save_options* options);
FP8OPT_API fp8opt_status fp8opt_wait_for_save(fp8opt_optimizer* optimizer);
// The report may be null.
FP8OPT_API fp8opt_status fp8opt_load(fp8opt_optimizer* optimizer, const char* path,
                                     const fp8opt_load_options* options, fp8opt_load_report* report);
FP8OPT_API fp8opt_status fp8opt_has_checkpoint(const char* path, int32_t* found);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif
