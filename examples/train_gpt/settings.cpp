// The optimizer's settings: a DeepSpeed file, and the values for its "auto".
#include <algorithm>

#include "options.h"

namespace gpt {
namespace {

// The recipe's loss scale starts at 2^32, where fp16 gradients overflow.
constexpr const char* kBuiltIn = R"({
  "train_batch_size": "auto",
  "gradient_accumulation_steps": "auto",
  "gradient_clipping": "auto",
  "optimizer": {
    "type": "AdamW",
    "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}
  },
  "scheduler": {
    "type": "WarmupDecayLR",
    "params": {"warmup_type": "linear", "warmup_max_lr": "auto", "warmup_num_steps": "auto",
               "total_num_steps": "auto"}
  },
  "fp8opt": {"recipe": "fp16_with_fp8_current_scaling_mixed", "tensor_clipping": "auto",
             "tensor_norm_history": 1024}
})";

std::map<std::string, fp8opt::ConfigValue> auto_values(const Options& options) {
  const auto given_lr = options.overrides.find("optimizer.params.lr");
  const double default_lr = options.optimizer == fp8opt::OptimizerType::muon ? 1e-2 : 5e-3;
  const fp8opt::ConfigValue lr = given_lr == options.overrides.end() ? default_lr : given_lr->second;
  const std::int64_t warmup_steps = std::max<std::int64_t>(options.steps / 10, 2);
  // Released gradients can neither be added up nor be clipped by their global norm.
  const auto gradients = options.overrides.find("fp8opt.gradients");
  const bool released = gradients != options.overrides.end() && gradients->second.text() == "released";
  return {{"train_batch_size", 16},
          {"gradient_accumulation_steps", released ? 1 : 2},
          {"gradient_clipping", released ? 0 : 1},
          {"fp8opt.tensor_clipping", released ? 2 : 0},
          {"optimizer.params.lr", lr},
          {"optimizer.params.betas", "[0.9, 0.95]"},
          {"optimizer.params.eps", 1e-8},
          {"optimizer.params.weight_decay", 0.1},
          {"scheduler.params.warmup_min_lr", 0},
          {"scheduler.params.warmup_max_lr", lr},
          {"scheduler.params.warmup_num_steps", warmup_steps},
          {"scheduler.params.total_num_steps", std::max(options.steps, warmup_steps + 1)},
          {"fp16.enabled", true},
          {"bf16.enabled", false}};
}

std::map<std::string, fp8opt::ConfigValue> overrides_of(const Options& options) {
  std::map<std::string, fp8opt::ConfigValue> overrides = options.overrides;
  if (options.optimizer == fp8opt::OptimizerType::muon) {
    overrides.try_emplace("optimizer.type", "Muon");
    overrides.try_emplace("fp8opt.muon.scaling", "match_adamw");  // so that one rate serves AdamW too
  }
  return overrides;
}

// A file may have a group of that name itself.
void add_group(fp8opt::Config& config, const fp8opt::ParameterGroup& group) {
  if (std::ranges::count(config.groups, group.name, &fp8opt::ParameterGroup::name) == 0)
    config.groups.push_back(group);
}

}  // namespace

fp8opt::Config resolve_config(const Options& options, int ranks) {
  const fp8opt::ConfigOptions additions{auto_values(options), overrides_of(options), ranks};
  fp8opt::Config config = options.config_file.empty()
                              ? fp8opt::Config::from_json(kBuiltIn, additions)
                              : fp8opt::Config::from_file(options.config_file, additions);
  config.seed += options.seed;
  add_group(config, {.name = kNoDecay, .weight_decay = 0});
  if (config.optimizer.type == fp8opt::OptimizerType::muon) {
    // Muon treats the Q, K and V of a fused projection as three matrices.
    const std::int64_t width = options.architecture.width;
    add_group(config, {.name = "qkv", .patterns = {"*.qkv"}, .split = {width, width, width}});
  }
  if (!config.batch.micro) config.batch.micro = std::max(16 / ranks, 1);
  if (!config.batch.accumulation_steps) config.batch.accumulation_steps = 1;
  return config;
}

}  // namespace gpt
