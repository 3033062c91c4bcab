// A C99 loop in the style of llm.c, with all weights in one arena and all gradients in another. A small
// network learns a sine wave, and resumes if it has a checkpoint.
//
//   c_arena CHECKPOINT STEPS
#include <fp8opt/c.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INPUTS = 2, HIDDEN = 4096, BATCH = 16, TENSORS = 3 };

typedef struct {
  float up[HIDDEN][INPUTS];
  float bias[HIDDEN];
  float down[HIDDEN];
} Arena;

static Arena weights, grads;

static void check(fp8opt_status status) {
  if (status == FP8OPT_OK) return;
  fprintf(stderr, "c_arena: %s\n", fp8opt_last_error());
  exit(1);
}

// In [-1, 1), from the top 24 bits of a linear congruential generator, whose low ones are poor.
static float next_random(uint64_t* state) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (float)(*state >> 40) / (1 << 23) - 1;
}

// Adds one example's gradient, times `factor`, and returns its squared error.
static float forward_and_backward(const float x[INPUTS], float factor) {
  static float hidden[HIDDEN];
  float y = 0;
  for (int h = 0; h < HIDDEN; ++h) {
    hidden[h] = fmaxf(0, weights.up[h][0] * x[0] + weights.up[h][1] * x[1] + weights.bias[h]);
    y += weights.down[h] * hidden[h] / 64;
  }
  const float error = y - sinf(2 * x[0] + x[1]);
  const float dy = 2 * error * factor / 64;
  for (int h = 0; h < HIDDEN; ++h) {
    const float dhidden = hidden[h] > 0 ? dy * weights.down[h] : 0;
    grads.down[h] += dy * hidden[h];
    grads.bias[h] += dhidden;
    for (int i = 0; i < INPUTS; ++i) grads.up[h][i] += dhidden * x[i];
  }
  return error * error;
}

static fp8opt_optimizer* make_optimizer(void) {
  static const int64_t shape[] = {HIDDEN, INPUTS};
  const fp8opt_parameter parameters[TENSORS] = {
      {"up", shape, 2, .weight = {.data = weights.up}, .grad = {.data = grads.up}},
      {"bias", shape, 1, .weight = {.data = weights.bias}, .grad = {.data = grads.bias}},
      {"down", shape, 1, .weight = {.data = weights.down}, .grad = {.data = grads.down}},
  };
  const fp8opt_options options = {
      .config_json = "{optimizer: {type: 'AdamW', params: {lr: 5e-3}}, gradient_clipping: 1}"};
  fp8opt_optimizer* optimizer = NULL;
  check(fp8opt_create(parameters, TENSORS, &options, &optimizer));
  return optimizer;
}

int main(int argc, char** argv) {
  const long steps = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
  if (steps <= 0) {
    fprintf(stderr, "usage: c_arena CHECKPOINT STEPS\n");
    return 2;
  }
  uint64_t random = 1;
  for (int h = 0; h < HIDDEN; ++h) {
    for (int i = 0; i < INPUTS; ++i) weights.up[h][i] = next_random(&random);
    weights.bias[h] = next_random(&random);
  }
  fp8opt_optimizer* optimizer = make_optimizer();

  int32_t resuming = 0;
  fp8opt_load_report loaded = {0};
  check(fp8opt_has_checkpoint(argv[1], &resuming));
  if (resuming) check(fp8opt_load(optimizer, argv[1], NULL, &loaded));
  if (loaded.user_bytes == sizeof random) memcpy(&random, loaded.user_data, sizeof random);

  for (long step = (long)loaded.step + 1; step <= steps; ++step) {
    float scale = 1;
    float loss = 0;
    check(fp8opt_loss_scale(optimizer, &scale));
    for (int example = 0; example < BATCH; ++example) {
      float x[INPUTS];
      for (int i = 0; i < INPUTS; ++i) x[i] = next_random(&random);
      loss += forward_and_backward(x, scale / BATCH) / BATCH;
    }
    check(fp8opt_report_loss(optimizer, loss));
    check(fp8opt_step(optimizer));
    check(fp8opt_zero_grad(optimizer));

    fp8opt_report report;
    check(fp8opt_last_step(optimizer, &report));
    if (step % 20 == 0) printf("step %ld  loss %.8f  norm %.4f\n", step, loss, report.grad_norm);
  }

  const fp8opt_save_options save = {.user_data = &random, .user_bytes = sizeof random};
  check(fp8opt_save(optimizer, argv[1], &save));
  fp8opt_destroy(optimizer);
  return 0;
}
