#include <cmath>
#include <cstdlib>

#include "base/text.h"
#include "checkpoint/io/data_writer.h"
#include "optimizer/state_layout.h"
#include "runtime/resume/tensor_load.h"
#include "tools/cli/checkpoints/input.h"
#include "tools/cli/progress.h"

namespace fp8opt::cli {
namespace {

using detail::ArrayFormat;
using detail::fail;
using detail::MasterKind;
using detail::Piece;

ArrayFormat state_array(DType dtype) {
  return {dtype, dtype == DType::f32 ? Scaling::tensor_pow2 : Scaling::flat_128};
}

ArrayFormat master_array(const TensorRecord& tensor, MasterKind kind) {
  if (kind != MasterKind::weight)
    return state_array(kind == MasterKind::scaled_f16 ? DType::f16 : DType::f32);
  detail::require_own_master(tensor.weight_dtype, tensor.weight_scaling, detail::quote(tensor.name));
  return {tensor.weight_dtype, tensor.weight_scaling, tensor.weight_scale.has_value()};
}

// The formats that an optimizer in this state would save.
std::vector<ArrayFormat> arrays_in(StatePrecision state, const Manifest& manifest,
                                   const TensorRecord& tensor) {
  std::vector<Slot> slots;
  slots.reserve(manifest.slots(tensor).size());
  for (const detail::SlotRecord& slot : manifest.slots(tensor))
    slots.push_back({slot.name.c_str(), slot.kind});
  const detail::StateLayout layout = detail::state_layout(state, tensor.weight_dtype, tensor.shape, slots);
  std::vector<ArrayFormat> arrays{master_array(tensor, layout.master)};
  for (const DType dtype : layout.slots) arrays.push_back(state_array(dtype));
  return arrays;
}

void set_loss_scale(double scale, Manifest& manifest, LossScaleConfig& settings) {
  if (!std::isnormal(static_cast<float>(scale)) || scale < 0)
    fail("--loss-scale is {}; it must be positive and finite", scale);
  if (settings.dynamic && (scale < settings.min || scale > settings.max)) {
    fail("--loss-scale is {}, outside the scaler's bounds of {} and {}", scale, settings.min, settings.max);
  }
  if (!settings.dynamic) settings.initial = scale;
  manifest.scaler = {.scale = static_cast<float>(scale), .overflows_left = settings.hysteresis};
}

// Fills the converted manifest's blobs from the original's.
class Copier {
 public:
  Copier(const CheckpointReader& reader, Manifest& converted, detail::DataWriter& writer)
      : reader_(reader),
        converted_(converted),
        writer_(writer),
        progress_("converting", total_elements(converted, select_tensors(converted, ""))) {}

  void run() {
    const Manifest& original = reader_.manifest();
    copy(original.user_data, converted_.user_data);
    for (std::size_t rank = 0; rank < original.ranks.size(); ++rank) {
      copy(original.ranks[rank].rank_data, converted_.ranks[rank].rank_data);
      copy(original.ranks[rank].optimizer_data, converted_.ranks[rank].optimizer_data);
    }
    for (std::size_t index = 0; index < original.tensors.size(); ++index) {
      TensorRecord& tensor = converted_.tensors[index];
      copy(original.tensors[index].amax_history, tensor.amax_history);
      for (Piece& piece : tensor.pieces) {
        for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role)
          copy(original.tensors[index], tensor, piece, role);
      }
    }
  }

 private:
  void copy(const std::optional<detail::Blob>& from, std::optional<detail::Blob>& to) {
    writer_.write(to, reader_.read_bytes(from));
  }

  void copy(const TensorRecord& from, TensorRecord& to, Piece& piece, std::size_t role) {
    const ArrayFormat& array = piece.cut->arrays[role];
    detail::TensorRef layout = piece.cut->layout(array);
    layout.scale_inv = array.has_scale_inv ? &piece.scale_inv : nullptr;
    layout.floored = role != 0 && array.scale_bytes != 0;
    const detail::ArrayTransfer transfer(reader_, from, role, *piece.cut, layout);
    const auto scales = choose_weight_scales(transfer, layout, from, from.frozen);
    if (scales && !from.frozen) {
      to.weight_scale = scales->current;
      to.next_weight_scale = scales->next;
    }
    transfer.run(scales ? std::optional(scales->current) : std::nullopt, [&](const detail::HostChunk& chunk) {
      writer_.write(piece, role, chunk);
      progress_.advance(chunk.range().size());
    });
  }

  const CheckpointReader& reader_;
  Manifest& converted_;
  detail::DataWriter& writer_;
  Progress progress_;
};

class ConvertCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Copy a checkpoint with another precision, loss scale, or merged shards",
        {path_option(in_, "IN"),
         {"OUT", &out_, "The new checkpoint's directory", true},
         {"--state",
          &state_,
          "The precision of masters and moments",
          false,
          {"fp32", "fp8", "lean", "minimal"}},
         {"--loss-scale", &loss_scale_, "The scale to go on from; it also ends an override"},
         {"--merge", &merge_, "Join the pieces of each tensor"}},
        "Values are rounded once, to nearest, and only where their format or their blocks change. The copy\n"
        "has one data file. A load converts precision and sharding by itself, so resuming needs neither.\n\n"
        "Example:\n  fp8opt convert run/last archive/step-9000 --state lean --merge"};
  }

  ExitCode run(Report& report) override {
    const auto reader = open_checkpoint(in_);
    require_no_checkpoint_at(out_);
    Manifest converted = plan(reader->manifest());
    verify_all(*reader);
    write_checkpoint(detail::make_posix_file_system(), {out_}, converted,
                     [&](detail::DataWriter& writer) { Copier(*reader, converted, writer).run(); });
    name_input(*reader, report);
    report.field("output", out_);
    report.field("state", detail::name_of(saved_config(converted).state));
    report.field("loss_scale", converted.scaler.override_scale.value_or(converted.scaler.scale));
    report.field("input_bytes", bytes_cell(reader->manifest().data_bytes()));
    report.field("output_bytes", bytes_cell(converted.data_bytes()));
    return flag_nonfinite(*reader, report);
  }

 private:
  Manifest plan(Manifest manifest) const {
    Config config = saved_config(manifest);
    if (!state_.empty()) config.state = *detail::state_named(state_);
    if (!loss_scale_.empty()) set_loss_scale(parse_scale(), manifest, config.loss_scale);
    manifest.config = config.to_json();
    detail::CutPool cuts;
    for (TensorRecord& tensor : manifest.tensors) {
      if (merge_ && !tensor.pieces.empty() && tensor.stored_size() == tensor.size()) {
        tensor.pieces = {
            {cuts.share({tensor.shape, {}, {0, tensor.size()}, tensor.pieces.front().cut->arrays})}};
      }
      if (state_.empty() || tensor.frozen) continue;
      for (Piece& piece : tensor.pieces) {
        const detail::Cut& cut = *piece.cut;
        piece.cut = cuts.share({cut.shape, cut.place, cut.range, arrays_in(config.state, manifest, tensor)});
      }
    }
    return manifest;
  }

  double parse_scale() const {
    char* end = nullptr;
    const double scale = std::strtod(loss_scale_.c_str(), &end);
    if (*end != '\0') fail("--loss-scale is {}, which is not a number", detail::quote(loss_scale_));
    return scale;
  }

  std::string in_;
  std::string out_;
  std::string state_;
  std::string loss_scale_;  // as text, so that 0 is an error and not the same as leaving it out
  bool merge_ = false;
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace fp8opt::cli
