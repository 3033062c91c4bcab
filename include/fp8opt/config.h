// Settings, from code or from a DeepSpeed file. `Config{}` is AdamW at scale 1 with no clipping.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "fp8opt/algorithm.h"
#include "fp8opt/detail/macros.h"
#include "fp8opt/recipe.h"
#include "fp8opt/tensor.h"

namespace fp8opt {

// How masters and moments are stored. docs/state.md has the formats and their bytes. An fp32 weight is always
// its own master, and a tensor of under 4096 elements always has `fp32` state.
//
// `minimal` refuses weights with block scales, and HiF8. It gives `lean` state to a vector of under 2^20
// elements, judged by the whole tensor's shape. It cannot recognize gains that are stacked as [layers, n] or
// lie inside one large arena, so give each of those as a parameter of its own.
enum class StatePrecision : std::uint8_t { fp32, fp8, lean, minimal, compact };

// What a group leaves unset is its optimizer's, and then the Config's. A group's own optimizer brings all its
// settings, so its decay is not the Config's. There may be 4096 groups, with 256 patterns in each.
struct ParameterGroup {
  std::string name;
  std::optional<double> lr{};
  std::optional<double> weight_decay{};
  std::optional<double> beta1{};
  std::optional<double> beta2{};
  std::optional<double> eps{};
  std::optional<StatePrecision> state{};
  OptimizerChoice optimizer{};

  // A parameter that names no group joins the first that sets any of these, and whose conditions all hold.
  std::vector<std::string> patterns{};  // as in a shell, such as "*.bias"; one has to match the whole name
  std::optional<int> min_dims{};
  std::optional<int> max_dims{};

  std::optional<MuonConfig> muon{};
  // For Muon: the sizes of the matrices that are fused in one, such as Q, K and V. If they add up to a
  // divisor of the rows they repeat, and each gathers its rows from all repeats, so Megatron's interleaved
  // QKV takes the sizes of one query group. Otherwise they split the columns, as GPT-2's c_attn needs.
  std::vector<std::int64_t> split{};
};

// A dynamic scale is divided by `factor` after overflows, and multiplied by it after clean steps. A static
// one still skips a step that overflows.
struct LossScaleConfig {
  bool dynamic = false;
  double initial = 1;  // the scale itself, when it is static
  double min = 1;
  double max = 0x1p64;
  double factor = 2;
  std::int64_t window = 1000;     // clean steps between growths
  bool grow_after_window = true;  // false waits one step more after an overflow, as DeepSpeed does
  int hysteresis = 2;             // overflows that it takes to lower the scale
  // Every clean step restores that allowance. Otherwise only a growth does.
  bool consecutive_hysteresis = false;
};

// DeepSpeed's WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle and LRRangeTest, step for step, and
// transformers' get_wsd_schedule. They count applied steps, and run on the backend.
enum class ScheduleType : std::uint8_t {
  constant,
  warmup,
  warmup_decay,
  warmup_cosine,
  one_cycle,
  range_test,
  warmup_stable_decay,  // which DeepSpeed lacks; its warmup is always linear
};

// How warmup_stable_decay falls, as x goes from 0 to 1: 1 - x, (1 + cos(pi x)) / 2, or 1 - sqrt(x).
enum class DecayShape : std::uint8_t { linear, cosine, root };

// The rates are those of parameters outside any group; a group keeps its ratio to them.
struct ScheduleConfig {
  ScheduleType type = ScheduleType::constant;
  bool linear_warmup = false;   // the default ramp is logarithmic
  bool staircase = false;       // range_test
  bool cycle_momentum = false;  // one_cycle: beta1 falls while the rate rises; it stops at 0.999

  std::int64_t steps_before = 0;     // the schedule starts as if so many steps had been applied
  std::int64_t warmup_steps = 1000;  // under one_cycle, the rising part
  std::int64_t total_steps = 0;      // where the decay or the cycle ends

  double min_lr = 0;
  double max_lr = 0;  // 0 takes the optimizer's rate

  // warmup_cosine starts and ends at these fractions of max_lr.
  double warmup_min_ratio = 0;
  double cosine_min_ratio = 1e-4;

  // With x = step_rate * steps / step_size, range_test multiplies min_lr by 1 + x, and one_cycle divides it
  // by 1 + x after its cycle.
  std::int64_t step_size = 0;
  double step_rate = 0;

  // The rest is for one_cycle. Without stairs, the rate changes on every step.
  int rising_stairs = 0;
  int falling_stairs = 0;
  double min_momentum = 0.8;
  double max_momentum = 0.9;
  double momentum_step_rate = 0;

  // A load sets these two, and checkpoints keep them; see LoadOptions::stage.
  std::int64_t stage = 1;
  std::int64_t stage_start = 0;  // the applied steps of earlier stages, of which a new optimizer has none

  // warmup_stable_decay falls over so many steps before total_steps. While that is 0 the rate stays at its
  // peak, and a load of such a run takes total_steps and these two from the configuration. A decay that
  // should have begun already then begins at the load, and is shorter.
  std::int64_t decay_steps = 0;
  DecayShape decay_shape = DecayShape::linear;
};

// For the loop to read: total = micro * accumulation_steps * data-parallel ranks.
struct BatchSizes {
  std::optional<std::int64_t> total{};
  std::optional<std::int64_t> micro{};
  std::optional<std::int64_t> accumulation_steps{};
};

// Who keeps the gradients until they are applied. docs/gradients.md compares the three.
//
// `released` refuses gradient_clipping, spike_threshold, several micro-batches, Context::reduce_gradients,
// sharded state, split tensors, and an Optimizer that takes all tensors at once. It has no measure, apply or
// skip, and no zero_grad or set_lr once a step has begun.
enum class GradientMode : std::uint8_t {
  borrowed,  // the loop, in Parameter::grad
  held,      // the library: take_grad adds each into a copy of its own
  released,  // nobody: take_grad updates the parameter
};

// A number, a boolean, or text in the syntax of a file, such as "bf16_mixed" or "[0.9, 0.95]".
class FP8OPT_API ConfigValue {
 public:
  // NOLINTBEGIN(google-explicit-constructor): these stand in braced lists
  ConfigValue() = default;
  ConfigValue(const char* text) : text_(text) {}
  ConfigValue(std::string text) : text_(std::move(text)) {}
  ConfigValue(bool flag) : text_(flag ? "true" : "false") {}
  ConfigValue(double number);
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  ConfigValue(Integer number) : text_(std::to_string(number)) {}
  // NOLINTEND(google-explicit-constructor)

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// What the caller adds to a file. Keys are paths in it, such as "optimizer.params.lr" or "fp8opt.recipe".
//
// An "auto" without a value is an error, except for these:
// - `fp16.enabled` and `bf16.enabled` are false if the other is true, or else follow the recipe.
// - The other keys of `fp16`, `bf16` and `zero_optimization` take their defaults.
// - `warmup_min_lr` is 0, and `warmup_max_lr` is the optimizer's rate, as in Hugging Face's Trainer.
// - A batch size is derived from the other two, or stays unset.
struct ConfigOptions {
  std::map<std::string, ConfigValue> auto_values;  // used only where the file says "auto"
  std::map<std::string, ConfigValue> overrides;    // used whatever the file says
  int data_parallel_size = 0;                      // 0 takes what three batch sizes imply, or else 1
  std::vector<Recipe> recipes;                     // one's own, which a file may then name
};

// A file's "fp8opt" section can set every field here under its own name.
struct FP8OPT_API Config {
  OptimizerConfig optimizer;
  std::vector<ParameterGroup> groups;
  ScheduleConfig schedule;
  LossScaleConfig loss_scale;
  double gradient_clipping = 0;  // the largest global L2 norm; 0 does not clip

  StatePrecision state = StatePrecision::fp8;
  std::uint64_t seed = 0;              // of stochastic rounding
  std::int64_t history_length = 1024;  // steps that history() and checkpoints remember, up to 1,000,000
  DelayedScaling delayed_scaling;

  // 1 and 2 shard the state over Context::data_parallel. Held gradients that the library reduces are sharded
  // at stage 2, and at stage 1 unless batch.accumulation_steps is above 1. Where they are not sharded, only
  // the last micro-batch travels.
  int zero_stage = 0;
  // The format in which reduced gradients travel: f32 or bf16, or f16, e4m3 or e5m2 with a scale for each 128
  // elements. Unset is that of Parameter::grad, or f32 if that is HiF8 or FP4. Without one it is f32, or f16
  // for held sums that are not f32.
  std::optional<DType> communication_dtype{};

  Recipe recipe;     // for the loop, which allocates the weights
  BatchSizes batch;  // for the loop, which runs the batches

  GradientMode gradients = GradientMode::borrowed;
  DType held_dtype = DType::f16;  // f32 or bf16, or f16 or e4m3 with a scale for each 128 elements
  // Released gradients are clipped at this multiple of the mean of their own earlier, clipped norms; 0 does
  // not clip. The mean is a plain one for 100 updates, and then gives the newest a weight of 0.01. A tensor's
  // first gradient is not clipped.
  double tensor_clipping = 0;

  // The share of the masters and moments, from 0 to 1, that a GPU keeps in pinned host memory. Whole tensors
  // go there, from the first on.
  double offload = 0;

  MuonConfig muon{};  // for OptimizerType::muon

  // The decay, up to 0.99999, of a running average of the masters; 0 keeps none. It starts from the master
  // after the first update, or after a load that brings no average. read_slot gives it as "weight_average".
  double weight_average = 0;
  // A step is skipped if its norm is above this multiple of the recent ones; 0 skips none. The guard begins
  // after 10 steps. Its mean is a plain one for 50 steps, and then gives the newest a weight of 0.02. A spike
  // enters it as if it had just reached the limit. The fifth spike in a row is applied, and the mean starts
  // again, as it does in a new stage.
  double spike_threshold = 0;
  // The last steps whose reports have each tensor's gradient norm, as far as 65536 norms go.
  std::int64_t tensor_norm_history = 0;

  // Where a ThroughputMeter without a jsonl_path writes metrics.jsonl. A file's "tensorboard" section sets
  // it.
  std::string metrics_folder{};

  // Sets `recipe`, and from it loss_scale, delayed_scaling and communication_dtype. Change those afterwards.
  void set_recipe(const Recipe& new_recipe);

  // Reads Hjson, as DeepSpeed does, in UTF-8 or UTF-16, of up to 4 MiB, 32 levels and 50,000 values. A syntax
  // error, a duplicate or misspelt key, and a setting that would change the numbers but is not supported are
  // a ConfigError. Other settings without effect get a notice, which this logs and ResolvedConfig returns.
  static Config from_json(const std::string& text, const ConfigOptions& options = {});
  // The same for a file. One that cannot be read is an IoError.
  static Config from_file(const std::string& path, const ConfigOptions& options = {});

  // A document that from_json reads back to the same settings.
  std::string to_json() const;

  // Throws ConfigError for the first setting out of range. FP8Optimizer calls it.
  void validate() const;
};

// A Config with the account of how a document became it.
struct FP8OPT_API ResolvedConfig {
  struct Setting {
    std::string name;    // the field of Config, such as "loss_scale.window"
    std::string value;   // as JSON
    std::string origin;  // such as "fp16.loss_scale_window, line 12" or "default"
  };

  Config config;
  std::vector<Setting> settings;     // those in effect
  std::vector<std::string> notices;  // where this library does otherwise than the document suggests

  static ResolvedConfig from_json(const std::string& text, const ConfigOptions& options = {});
  static ResolvedConfig from_file(const std::string& path, const ConfigOptions& options = {});
};

}  // namespace fp8opt
