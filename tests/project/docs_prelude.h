// What the docs' fragments of code may assume.
#pragma once

#include <fp8opt/fp8opt.h>
#include <fp8opt/layers.h>

extern bool training, due;
extern int accumulation;
extern std::int64_t tokens, batch, sequence;
extern void *g16, *stream;

extern fp8opt::Config config;
extern fp8opt::Context context;
extern fp8opt::FP8Optimizer opt;
extern fp8opt::Hyperparameters hyperparameters;
extern fp8opt::Parameter parameter;
extern fp8opt::TensorView x, y, dx, dy, bias, bias_grad;
extern std::vector<fp8opt::Parameter> params;

struct Loader {
  std::string position();
  void seek(const std::string& position);
};
extern Loader loader;

void forward_and_backward(float loss_factor);
void backward_of(const fp8opt::Parameter& weight, void* gradient, float loss_factor);
void launch_backward(void* on_stream, const float* loss_scale);
void show(double first, std::optional<double> second);
