#include "comm/reduce/weight_gather.h"

#include <algorithm>

namespace fp8opt::detail {
namespace {

class SpanList {
 public:
  // The given bytes of each row of a matrix.
  void add(void* matrix, Range bytes, std::int64_t rows = 1, std::int64_t row_stride = 0) {
    spans.push_back({length, rows * bytes.size(), static_cast<std::uint8_t*>(matrix) + bytes.begin,
                     bytes.size(), row_stride});
    length += round_up(spans.back().bytes, kCopyAlignment);
  }

  std::vector<CopySpan> spans;
  std::int64_t length = 0;
  std::vector<std::int64_t> cuts{0};  // between the peers' shares
};

Range code_range(DType dtype, Range elements) {
  return {code_bytes(dtype, elements.begin), code_bytes(dtype, elements.end)};
}

void add_elements(const TensorRef& tensor, Range share, SpanList& list) {
  list.add(tensor.data, code_range(tensor.dtype, share));
  if (tensor.block_scales != nullptr) list.add(tensor.block_scales, scale_span(tensor, share));
}

// `rows` start on a block of scales.
void add_box(const TensorRef& tensor, Range rows, Range columns, SpanList& list) {
  list.add(tensor.codes_at(rows.begin * tensor.cols), code_range(tensor.dtype, columns), rows.size(),
           code_bytes(tensor.dtype, tensor.cols));
  if (tensor.block_scales == nullptr) return;
  const auto scale_bytes = [&](std::int64_t cols) { return block_scale_bytes(tensor.scaling, 1, cols); };
  list.add(tensor.block_scale_at(rows.begin, 0), {scale_bytes(columns.begin), scale_bytes(columns.end)},
           ceil_div(rows.size(), block_of(tensor.scaling).rows), scale_bytes(tensor.cols));
}

// The weight is a stack of matrices. The share's rows in each are columns of that matrix's transpose.
void add_transposed(const WorkingWeight& working, Range share, SpanList& list) {
  const std::int64_t width = working.weight.cols;
  const std::int64_t height = working.transposed.cols;
  const Range rows{share.begin / width, share.end / width};
  for (std::int64_t matrix = rows.begin / height; matrix * height < rows.end; ++matrix) {
    const Range columns{std::max<std::int64_t>(rows.begin - matrix * height, 0),
                        std::min(rows.end - matrix * height, height)};
    add_box(working.transposed, {matrix * width, (matrix + 1) * width}, columns, list);
  }
}

void add_share(const WorkingWeight& working, Range share, SpanList& list) {
  if (share.empty()) return;
  add_elements(working.weight, share, list);
  if (!working.transposed.empty()) add_transposed(working, share, list);
}

SpanList list_spans(const ShardGroup& group, const std::vector<WorkingWeight>& weights) {
  SpanList list;
  for (int peer = 0; peer < group.peers.size(); ++peer) {
    const Range members = group.map.tensors_of(peer);
    for (std::int64_t member = members.begin; member < members.end; ++member) {
      add_share(weights[group.parameters[member]], group.map.share(member, peer), list);
    }
    list.cuts.push_back(list.length);
  }
  return list;
}

}  // namespace

WeightGather::WeightGather(Link link, const std::vector<ShardGroup>& groups,
                           const std::vector<WorkingWeight>& weights, BucketMemory& staging)
    : link_(std::move(link)) {
  for (const ShardGroup& group : groups) {
    const Line& line = lines_.emplace_back(make_line(group, weights));
    staging.reserve(link_.device, line.bucket_length * line.peers.size());
  }
}

WeightGather::Line WeightGather::make_line(const ShardGroup& group,
                                           const std::vector<WorkingWeight>& weights) const {
  const SpanList list = list_spans(group, weights);
  const std::int64_t shard = longest_shard(list.cuts);
  const std::int64_t units =
      std::max<std::int64_t>(link_.bucket_bytes / group.peers.size() / kCopyAlignment, 1);
  constexpr std::string_view kPurpose = "the weight gather's bookkeeping";
  return {group.peers, Buffer(link_.device, list.cuts, kPurpose), Buffer(link_.device, list.spans, kPurpose),
          shard, std::min(units * kCopyAlignment, shard)};
}

void WeightGather::follow(const std::vector<ShardGroup>& groups, const std::vector<WorkingWeight>& weights) {
  for (std::size_t index = 0; index < groups.size(); ++index)
    lines_[index].spans.write(list_spans(groups[index], weights).spans);
}

void WeightGather::gather(const BucketMemory& staging) const {
  for (const Line& line : lines_) {
    for (std::int64_t offset = 0; offset < line.shard_length; offset += line.bucket_length) {
      const std::int64_t length = std::min(line.bucket_length, line.shard_length - offset);
      CopyJob job{.bucket = {line.cuts.data(), line.peers.size(), line.peers.self, offset, length},
                  .spans = line.spans.data(),
                  .span_count = static_cast<std::int64_t>(line.spans.size()),
                  .slots = {staging.data(), length},
                  .outgoing = true};
      link_.jobs->run(job);
      gather_among(*link_.communicator, line.peers, staging.data(), length, link_.stream);
      job.outgoing = false;
      link_.jobs->run(job);
    }
  }
}

}  // namespace fp8opt::detail
