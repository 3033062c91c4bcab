#include "comm/replicas/replica_check.h"

#include <algorithm>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kPurpose = "comparing replicas";

std::uint32_t pair_of(const ReplicaEntry& entry) { return entry.piece % kPresencePairs; }

// Modulo 2^64. With three replicas, -2 + 1 + 1 is zero, and no sum of only some of them is.
std::uint64_t cancelling_weight(bool is_first, std::int64_t count) { return is_first ? 1 - count : 1; }

std::string piece_text(const Layout& layout, std::size_t piece) {
  const TensorLayout& tensor = layout.tensors[layout.replicated[piece]];
  return "parameter " + tensor_text(tensor.name, tensor.expert);
}

std::string absent_text(const Layout& layout, const ReplicaFinding& finding) {
  for (std::size_t piece = 0; piece < layout.replicated.size(); ++piece) {
    if (finding.presence[0] * (piece + 1) == finding.presence[1]) return piece_text(layout, piece);
  }
  return "more than one parameter";
}

}  // namespace

ReplicaEntry ReplicaCheck::entry_for(int parameter, const PieceLayout& piece, int rank) {
  return {parameter, static_cast<std::uint32_t>(piece.replicated),
          cancelling_weight(rank == piece.owner, piece.replica_count)};
}

ReplicaCheck::ReplicaCheck(ReplicaCheckSetup setup)
    : setup_(std::move(setup)), comparisons_left_(setup_.compares_values ? kComparedSteps : 0) {
  const std::shared_ptr<Device>& device = setup_.link.device;
  const Communicator& world = *setup_.link.communicator;
  setup_.progress.weight = cancelling_weight(world.rank() == 0, world.size());
  std::vector<ReplicaEntry>& entries = setup_.entries;
  std::ranges::sort(entries, {}, pair_of);
  std::vector<std::int32_t> pair_starts;
  for (std::uint32_t pair = 0; pair <= kPresencePairs; ++pair) {
    pair_starts.push_back(
        static_cast<std::int32_t>(std::ranges::lower_bound(entries, pair, {}, pair_of) - entries.begin()));
  }
  entries_ = Buffer(device, entries, kPurpose);
  pair_starts_ = Buffer(device, pair_starts, kPurpose);
  finding_ = Buffer<ReplicaFinding>(device, 1, kPurpose);
  if (!setup_.compares_values) return;

  std::vector<LineEntry> line;
  line.reserve(entries.size());
  for (const ReplicaEntry& entry : entries)
    line.push_back({std::ssize(line) * Sketch::kElements, entry.parameter, 0});
  const std::int64_t length = std::ssize(line) * Sketch::kElements;
  sample_entries_ = Buffer(device, line, kPurpose);
  sample_cuts_ = Buffer(device, std::vector<std::int64_t>{0, length}, kPurpose);
  samples_ = Buffer<float>(device, length, kPurpose);
  sketch_words_ = Buffer<std::uint32_t>(
      device, 1 + setup_.piece_count * sizeof(Sketch) / sizeof(std::uint32_t), kPurpose);
}

void ReplicaCheck::contribute() {
  if (comparisons_left_ != 0) compare_values();
  setup_.link.jobs->run(TallyAgreement{setup_.progress, entries_.data(), pair_starts_.data(),
                                       setup_.gradients, setup_.presence_words},
                        kPresencePairs);
}

void ReplicaCheck::compare_values() {
  const Link& link = setup_.link;
  const auto entry_count = static_cast<std::int64_t>(entries_.size());
  link.jobs->run(PackJob{.bucket = {sample_cuts_.data(), 1, 0, 0, static_cast<std::int64_t>(samples_.size())},
                         .entries = sample_entries_.data(),
                         .entry_count = entry_count,
                         .gradients = setup_.gradients,
                         .wire = DType::f32,
                         .slots = {reinterpret_cast<std::uint8_t*>(samples_.data()), 0}});

  std::uint32_t* words = sketch_words_.data();
  const SketchTables tables{reinterpret_cast<Sketch*>(words + 1), words, finding_.data()};
  link.device->zero(words, sketch_words_.size() * sizeof(std::uint32_t));
  link.jobs->run(DrawSketch{tables, entries_.data(), setup_.gradients, samples_.data()}, entry_count);
  link.communicator->max(words, sketch_words_.size(), link.stream);
  link.jobs->run(CompareSketches{tables}, static_cast<std::int64_t>(setup_.piece_count));
}

void ReplicaCheck::judge() {
  const Link& link = setup_.link;
  link.jobs->run(JudgeReplicas{setup_.presence_words, setup_.overflow_words, link.communicator->size(),
                               comparisons_left_ != 0, finding_.data(), setup_.fault},
                 1);
  if (comparisons_left_ != 0) --comparisons_left_;
  if (link.device->is_host() && finding_.data()->compared != 0) comparisons_left_ = 0;
}

void ReplicaCheck::throw_finding(const Layout& layout, std::string_view outcome) {
  const ReplicaFinding finding = finding_.read(0);
  finding_.write(0, {.compared = finding.compared});
  if (finding.out_of_step != 0) {
    fail(
        "the ranks differ in their count of applied steps, their loss scale or their learning rate. "
        "Call skip(), set_lr and the loss scale's setters alike on every rank. {}",
        outcome);
  }
  if (finding.presence[0] != 0) {
    fail(
        "{} has a gradient on some of its replicas and none on others. "
        "Give it one on all of them or on none. {}",
        absent_text(layout, finding), outcome);
  }
  fail(
      "the replicas of {} have different gradients. If they are different experts, give each its index "
      "in the whole model as Parameter::expert; if they are parts of one tensor, give each its "
      "Parameter::place; otherwise average the gradients before the step, "
      "or set Context::reduce_gradients. {}",
      piece_text(layout, ~finding.differing), outcome);
}

}  // namespace fp8opt::detail
