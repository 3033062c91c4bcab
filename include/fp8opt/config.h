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

// How masters and moments are stored. docs/state.md has the formats and their bytes.
enum class StatePrecision : std::uint8_t { fp32, fp8, lean, minimal, compact };

// What a group leaves unset is its optimizer's, and then the Config's.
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
  // For Muon: the sizes of the matrices that are fused in one, such as Q, K and V. They may repeat down the
  // rows, or else along the columns.
  std::vector<std::int64_t> split{};
};

struct LossScaleConfig {
  bool dynamic = false;
  double initial = 1;  // the scale itself, when it is static
  double min = 1;
  double max = 0x1p64;
  double factor = 2;
  std::int64_t window = 1000;     // clean steps between growths
  bool grow_after_window = true;  // false waits one step more after an overflow, as DeepSpeed does
  int hysteresis = 2;             // overflows that it takes to lower the scale
  bool consecutive_hysteresis = false;
};

// DeepSpeed's WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle and LRRangeTest, step for step.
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
  bool cycle_momentum = false;  // one_cycle: beta1 falls while the rate rises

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
  // peak, and a load of such a run takes these three from the configuration.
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
struct ConfigOptions {
  std::map<std::string, ConfigValue> auto_values;  // used only where the file says "auto"
  std::map<std::string, ConfigValue> overrides;    // used whatever the file says
  int data_parallel_size = 0;                      // 0 takes what three batch sizes imply, or else 1
  std::vector<Recipe> recipes;                     // one's own, which a file may then name
};

struct FP8OPT_API Config {
  OptimizerConfig optimizer;
  std::vector<ParameterGroup> groups;
  ScheduleConfig schedule;
  LossScaleConfig loss_scale;
  double gradient_clipping = 0;  // the largest global L2 norm; 0 does not clip

  StatePrecision state = StatePrecision::fp8;
  std::uint64_t seed = 0;              // of stochastic rounding
  std::int64_t history_length = 1024;  // steps that history() and checkpoints remember
  DelayedScaling delayed_scaling;

  // These two act only where the Context has data-parallel ranks.
  int zero_stage = 0;                          // 1 and 2 shard the state
  std::optional<DType> communication_dtype{};  // of reduced gradients; unset is the gradients' own

  // These two are for the loop, which allocates the weights and runs the batches.
  Recipe recipe;
  BatchSizes batch;

  GradientMode gradients = GradientMode::borrowed;
  DType held_dtype = DType::f16;  // f32 or bf16, or f16 or e4m3 with a scale for each 128 elements
  // Released gradients are clipped at this multiple of the running mean of their own norms; 0 does not clip.
  double tensor_clipping = 0;

  // The share of the masters and moments, from 0 to 1, that a GPU keeps in pinned host memory.
  double offload = 0;

  MuonConfig muon{};  // for OptimizerType::muon

  // The decay, such as 0.999, of a running average of the weights; 0 keeps none. read_slot gives it as
  // "weight_average".
  double weight_average = 0;
  // A step is skipped if its norm is above this multiple of the recent ones; 0 skips none.
  double spike_threshold = 0;
  // The last steps whose reports have each tensor's gradient norm, as far as 65536 norms go.
  std::int64_t tensor_norm_history = 0;

  // Where a ThroughputMeter without a jsonl_path writes metrics.jsonl. A file's "tensorboard" section sets
  // it.
  std::string metrics_folder{};

  // Sets `recipe`, and from it loss_scale, delayed_scaling and communication_dtype. Change those afterwards.
  void set_recipe(const Recipe& new_recipe);

  // These log each notice. ResolvedConfig returns them instead.
  static Config from_json(const std::string& text, const ConfigOptions& options = {});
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
