// ZeRO, the batch sizes, and the keys that belong to DeepSpeed's engine.
#include <algorithm>
#include <filesystem>

#include "base/text.h"
#include "runtime/config/sections/reading.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kZeroEngineKeys =
    "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce "
    "allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm "
    "retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint sub_group_size reflow "
    "cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 round_robin_gradients "
    "parameter_alignment zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather "
    "memory_efficient_linear pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings "
    "enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module "
    "prefetch_bucket_size stage3_prefetch_bucket_size param_persistence_threshold "
    "stage3_param_persistence_threshold model_persistence_threshold stage3_model_persistence_threshold "
    "max_live_parameters stage3_max_live_parameters max_reuse_distance stage3_max_reuse_distance "
    "gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save "
    "stage3_gather_fp16_weights_on_model_save module_granularity_threshold "
    "stage3_module_granularity_threshold use_all_reduce_for_fetch_params "
    "stage3_use_all_reduce_for_fetch_params allgather_sequential stage3_allgather_sequential";

constexpr std::string_view kZeroLackingKeys =
    "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
    "zeropp_loco_error_feedback zenflow";

constexpr std::string_view kEngineKeys =
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers disable_python_gc "
    "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather fp32_allreduce "
    "seq_parallel_communication_data_type managed_gradient_accumulation zero_allow_untested_optimizer "
    "zero_force_ds_cpu_optimizer activation_checkpointing comms_logger flops_profiler "
    "wandb comet csv_monitor autotuning hybrid_engine pipeline checkpoint aio nebula datastates "
    "compile tensor_parallel expert_parallel sequence_parallel_size use_data_before_expert_parallelism "
    "dataloader_drop_last graph_harvesting vocabulary_size";

constexpr std::string_view kLackingKeys =
    "amp torch_autocast compression_training quantize_training weight_quantization eigenvalue "
    "progressive_layer_drop curriculum_learning data_efficiency sparse_attention elasticity";

void read_stage(Reading& reading, const ConfigEntry& entry) {
  if (!entry.has_value()) return;
  const std::int64_t stage = entry.integer(0, 3);
  reading.assign(reading.config().zero_stage, static_cast<int>(std::min<std::int64_t>(stage, 2)),
                 entry.origin());
  if (stage == 3) {
    reading.notice(
        "ZeRO stage 3 runs as stage 2: the state is sharded, and every rank keeps the whole working weights");
  }
}

enum class OffloadDevice : std::uint8_t { none, cpu, nvme };

struct Offload {
  OffloadDevice device;
  const ConfigEntry& asked_by;
};

// `old_switch` is the earlier spelling of device "cpu".
Offload read_offload(const ConfigEntry& entry, const ConfigEntry& old_switch) {
  if (old_switch && !old_switch.is_auto() && old_switch.flag()) {
    if (entry) old_switch.refuse(entry.path() + " is given too");
    return {OffloadDevice::cpu, old_switch};
  }
  const ConfigEntry device = Section(entry)["device"];
  if (!device || device.is_auto()) return {OffloadDevice::none, entry};
  return {static_cast<OffloadDevice>(device.choice({"none", "cpu", "nvme"})), entry};
}

void note_no_offload(Reading& reading, const Offload& offload, std::string_view what) {
  if (offload.device == OffloadDevice::none) return;
  reading.notice(fmt::format("{} has no effect: {} in the memory of the backend that runs the step",
                             offload.asked_by.path(), what));
}

void read_state_offload(Reading& reading, const ConfigEntry& entry, const ConfigEntry& old_switch) {
  const Offload offload = read_offload(entry, old_switch);
  if (offload.device != OffloadDevice::cpu)
    return note_no_offload(reading, offload, "masters and moments stay");
  reading.assign(reading.config().offload, 1, offload.asked_by.origin());
  if (const ConfigEntry ratio = Section(entry)["ratio"]; ratio && !ratio.is_auto()) {
    reading.take(ratio, reading.config().offload);
  }
}

// The defaults are DeepSpeed's, which also passes over keys that it does not know here.
void read_tensorboard(Reading& reading, const ConfigEntry& entry) {
  if (!entry.is(Value::Kind::object)) return;
  Section section(entry);
  const ConfigEntry enabled = section["enabled"];
  if (!enabled || enabled.is_auto() || !enabled.flag()) return;
  const auto text_or = [&](std::string_view key, const std::string& usual) {
    const ConfigEntry part = section[key];
    return part && !part.is_auto() ? part.value().text : usual;
  };
  const std::string folder =
      std::filesystem::path(text_or("output_path", "")) / text_or("job_name", "DeepSpeedJobName");
  reading.assign(reading.config().metrics_folder, folder.empty() ? "." : folder, enabled.origin());
  reading.notice_about(
      &reading.config().metrics_folder,
      fmt::format("tensorboard: a ThroughputMeter writes the steps to metrics.jsonl in {}, and "
                  "`python -m fp8opt.tensorboard` turns that into TensorBoard's events",
                  quote(folder)));
}

struct BatchKey {
  ConfigEntry entry;
  std::optional<std::int64_t>& size;

  void read(Reading& reading) const {
    if (entry && !entry.is_auto()) reading.assign(size, entry.integer(1, INT_MAX), entry.origin());
  }
};

std::int64_t rank_count(const BatchSizes& batch, int data_parallel_size) {
  if (data_parallel_size > 0) return data_parallel_size;
  if (!batch.total || !batch.micro || !batch.accumulation_steps) return 1;
  return std::max<std::int64_t>(1, *batch.total / (*batch.micro * *batch.accumulation_steps));
}

// Derives the third size from two, as DeepSpeed does. Each size is below 2^31, so two multiply safely.
void derive_batch_size(Reading& reading, const ConfigEntry& total_entry, std::int64_t ranks) {
  auto& [total, micro, steps] = reading.config().batch;
  const std::string ranks_text = fmt::format("{} data-parallel rank{}", ranks, ranks == 1 ? "" : "s");
  const std::string origin = "derived for " + ranks_text;
  if (!total) {
    if (!micro || !steps) return;
    if (*micro * *steps > INT_MAX / ranks)
      fail<ConfigError>("the batch sizes multiply to more than {}", INT_MAX);
    reading.assign(total, *micro * *steps * ranks, origin);
  }
  if (micro && !steps) reading.assign(steps, std::max<std::int64_t>(1, *total / ranks / *micro), origin);
  if (steps && !micro) reading.assign(micro, std::max<std::int64_t>(1, *total / ranks / *steps), origin);
  if (!micro || !steps || (*total % ranks == 0 && *total / ranks == *micro * *steps)) return;
  total_entry.refuse(
      fmt::format("must equal train_micro_batch_size_per_gpu ({}) x gradient_accumulation_steps ({}) x {}",
                  *micro, *steps, ranks_text));
}

// A misspelt key that DeepSpeed would pass over in silence is an error if the real key changes the run.
void check_unknown_keys(Reading& reading, const Section& root, const Words& keys_that_matter) {
  constexpr std::size_t kMostNamed = 10;
  const std::vector<ConfigEntry> unknown = root.unknown();
  std::size_t named = 0;
  for (const ConfigEntry& entry : unknown) {
    const std::string& key = entry.value().key;
    const bool is_path =
        key.find('.') != std::string::npos && contains(keys_that_matter, key.substr(0, key.find('.')));
    if (is_path)
      entry.refuse(
          "a file nests its sections and takes no dotted keys; for fp16.enabled, write \"fp16\": "
          "{\"enabled\": true}");
    if (entry.value().line == 0 || !closest(key, keys_that_matter).empty()) root.refuse_key(entry);
    if (++named > kMostNamed) continue;
    reading.notice(
        fmt::format("the unknown key {} is ignored{}", excerpt(key), suggestion(key, root.known())));
  }
  if (named > kMostNamed) reading.notice(fmt::format("{} more unknown keys are ignored", named - kMostNamed));
}

}  // namespace

void read_zero(Reading& reading, const ConfigEntry& entry) {
  Section section(entry);
  read_stage(reading, section["stage"]);
  read_state_offload(reading, section["offload_optimizer"], section["cpu_offload"]);
  note_no_offload(reading, read_offload(section["offload_param"], section["cpu_offload_param"]),
                  "the weights stay");
  for (const std::string_view key : split(kZeroLackingKeys, " ")) refuse_if_on(section[key]);
  reading.ignore(section, kZeroEngineKeys);
  section.finish();
}

void read_batch_sizes(Reading& reading, Section& root, int data_parallel_size) {
  BatchSizes& batch = reading.config().batch;
  const BatchKey total{root["train_batch_size"], batch.total};
  const BatchKey micro{root["train_micro_batch_size_per_gpu"], batch.micro};
  const BatchKey steps{root["gradient_accumulation_steps"], batch.accumulation_steps};
  for (const BatchKey* key : {&total, &micro, &steps}) key->read(reading);

  const bool only_one_size = batch.total.has_value() != batch.micro.has_value();
  const bool other_is_auto = total.entry.is_auto() || micro.entry.is_auto();
  if (only_one_size && !steps.entry && !other_is_auto) reading.assign(steps.size, 1, kDeepSpeedDefault);
  derive_batch_size(reading, total.entry, rank_count(batch, data_parallel_size));

  // The optimizer does not need these, so they may stay open.
  Words open;
  for (const BatchKey* key : {&total, &micro, &steps}) {
    if (key->entry.is_auto() && !key->size) open.emplace_back(key->entry.path());
  }
  if (!open.empty())
    reading.notice(fmt::format(
        "these batch sizes are \"auto\" and cannot be derived, so they are left to the training loop: {}",
        list_text(open)));
}

void read_engine_keys(Reading& reading, Section& root) {
  if (const ConfigEntry op = root["gradient_allreduce_op"];
      reading.given(op) && op.choice({"mean", "sum"}) == 1) {
    op.refuse("gradients are always averaged here; multiply the loss by the number of ranks instead");
  }
  Section data_types(root["data_types"]);
  if (data_types && !data_types.entry().value().items.empty()) {
    reading.notice("data_types has no effect: weights and gradients have the types that the loop allocates");
  }
  const Words keys_that_matter = root.known();
  for (const std::string_view key : split(kLackingKeys, " ")) refuse_if_on(root[key]);
  read_tensorboard(reading, root["tensorboard"]);
  reading.ignore(root, kEngineKeys);
  check_unknown_keys(reading, root, keys_that_matter);
}

}  // namespace fp8opt::detail
