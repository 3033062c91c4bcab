#include "comm/reduce/held_sums.h"

#include <algorithm>

namespace fp8opt::detail {
namespace {

constexpr std::string_view kHeldTables = "the held gradients' bookkeeping";

std::int64_t padded_size(const HeldTensor& tensor) { return round_up(tensor.kept.size(), kWireBlock); }

}  // namespace

HeldSums::HeldSums(const HeldSumsSetup& setup)
    : link_(setup.link),
      published_(setup.published),
      counts_(link_.device, setup.tensors.size(), kHeldTables) {
  std::int64_t length = 0;
  std::vector<float> scale_invs;
  for (const HeldTensor& tensor : setup.tensors) {
    length += padded_size(tensor);
    scale_invs.push_back(1 / tensor.divisor);
  }
  length = std::max<std::int64_t>(length, kWireBlock);
  memory_ = Buffer<std::uint8_t>(link_.device, wire_bytes(setup.dtype, length), "the held gradients");
  scale_invs_ = Buffer(link_.device, scale_invs, kHeldTables);

  const TensorRef line = wire_ref(setup.dtype, memory_.data(), {0, length});
  std::vector<PublishHeld::Sum> sums;
  std::int64_t start = 0;
  for (const HeldTensor& tensor : setup.tensors) {
    const std::size_t index = jobs_.size();
    TensorRef sum = tensor_on_line(line, start - tensor.kept.begin, tensor.kept, tensor.like);
    start += padded_size(tensor);
    jobs_.push_back({.sum = sum,
                     .range = tensor.kept,
                     .count = counts_.data() + index,
                     .seed = setup.seed,
                     .steps = setup.steps,
                     .noise_id = tensor.noise_id,
                     .placement = tensor.placement});
    if (tensor.divisor != 1) sum.scale_inv = scale_invs_.data() + index;
    sums.push_back({sum, tensor.status});
  }
  sums_ = Buffer(link_.device, sums, kHeldTables);
}

HoldJob HeldSums::job(int parameter, Addend addend, const TensorRef& gradient, Range range,
                      std::int64_t whole_size) const {
  HoldJob job = jobs_[parameter];
  job.gradient = gradient;
  job.range = range;
  job.whole_size = whole_size;
  if (addend == Addend::mean) job.noise_id = ~job.noise_id;
  return job;
}

void HeldSums::restart() { link_.device->zero(counts_.data(), counts_.size() * sizeof(HeldCount)); }

void HeldSums::publish() {
  link_.jobs->run(PublishHeld{sums_.data(), counts_.data(), published_},
                  static_cast<std::int64_t>(sums_.size()));
}

}  // namespace fp8opt::detail
