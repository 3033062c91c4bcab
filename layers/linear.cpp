#include <climits>
#include <memory>

#include "base/text.h"
#include "fp8opt/layers.h"
#include "layers/parallel_linear.h"

namespace fp8opt {
namespace {

using detail::fail;
using detail::LinearCall;
using detail::Range;
using detail::TensorRef;

constexpr std::int64_t kMaxGroups = 1 << 16;

// Where the groups lie in the matrix of tokens.
class GroupRows {
 public:
  GroupRows(const TokenGroups& tokens, std::size_t groups, const std::string& what) {
    if (tokens.counts.size() != groups) {
      fail("{}: the layer has {} groups, but TokenGroups::counts has {} entries; give one for each group",
           what, groups, tokens.counts.size());
    }
    if (tokens.alignment < 1 || tokens.alignment > INT_MAX) {
      fail("{}: TokenGroups::alignment is {}, but must be from 1 to {} tokens", what, tokens.alignment,
           INT_MAX);
    }
    for (const std::int64_t count : tokens.counts) {
      if (count < 0 || count > INT_MAX) {
        fail("{}: group {} has {} tokens, not from 0 to {}", what, rows_.size(), count, INT_MAX);
      }
      rows_.push_back({total_, total_ + count});
      total_ += detail::round_up(count, tokens.alignment);
    }
  }

  std::int64_t total() const { return total_; }
  std::int64_t count(std::size_t group) const { return rows_[group].size(); }

  TensorView part(const TensorRef& matrix, std::size_t group) const {
    return {detail::rows_of(matrix, rows_[group].begin, count(group)).data, matrix.dtype};
  }

  void zero_padding(detail::Workspace& workspace, const TensorRef& matrix) const {
    for (std::size_t group = 0; group < rows_.size(); ++group) {
      const std::int64_t next = group + 1 < rows_.size() ? rows_[group + 1].begin : total_;
      workspace.zero(detail::rows_of(matrix, rows_[group].end, next - rows_[group].end));
    }
  }

 private:
  std::vector<Range> rows_;
  std::int64_t total_ = 0;
};

void check_entries(std::size_t entries, const char* name, std::size_t groups, const std::string& what) {
  if (entries != groups) {
    fail("{}: the layer has {} groups, but {} has {} entries; give one for each group", what, groups, name,
         entries);
  }
}

}  // namespace

Linear::Linear(const LayerWorkspace& workspace, const LinearOptions& options)
    : layer_(std::make_unique<detail::ParallelLinear>(workspace.workspace_, options)) {}

Linear::Linear(Linear&&) noexcept = default;
Linear& Linear::operator=(Linear&&) noexcept = default;
Linear::~Linear() = default;

void Linear::forward(std::int64_t tokens, const TensorView& x, const LinearWeights& weights,
                     const TensorView& y) {
  layer_->forward(layer_->forward_call(tokens, x, weights, y));
}

void Linear::backward(std::int64_t tokens, const TensorView& x, const LinearWeights& weights,
                      const TensorView& dy, const TensorView& dx, const LinearGrads& grads) {
  layer_->backward(layer_->backward_call(tokens, x, weights, dy, dx, grads));
}

std::string Linear::save_state() const { return layer_->local().save_state(); }

void Linear::load_state(const std::string& bytes) { layer_->local().load_state(bytes); }

GroupedLinear::GroupedLinear(const LayerWorkspace& workspace, const LinearOptions& options,
                             std::int64_t groups) {
  const std::string what = "grouped layer " + detail::quote(options.name);
  if (groups < 1 || groups > kMaxGroups) fail("{}: groups is {}, not from 1 to {}", what, groups, kMaxGroups);
  if (options.parallel.sequence_parallel)
    fail("{}: a GroupedLinear cannot be sequence-parallel; turn TensorParallel::sequence_parallel off", what);
  for (std::int64_t index = 0; index < groups; ++index) {
    LinearOptions own = options;
    own.name = fmt::format("{}[{}]", options.name, index);
    groups_.emplace_back(workspace, own);
  }
}

// Every group's arguments are checked before the first one runs, here and below.
void GroupedLinear::forward(const TokenGroups& tokens, const TensorView& x,
                            const std::vector<LinearWeights>& weights, const TensorView& y) {
  const detail::ParallelLinear& first = *groups_.front().layer_;
  const GroupRows rows(tokens, groups_.size(), first.what());
  check_entries(weights.size(), "weights", groups_.size(), first.what());
  const TensorRef all_x = first.input_side(x, rows.total(), "x");
  const TensorRef all_y = first.output_side(y, rows.total(), "y");
  first.check_apart(all_y, "y", {all_x});

  std::vector<LinearCall> calls(groups_.size());
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    calls[i] =
        groups_[i].layer_->forward_call(rows.count(i), rows.part(all_x, i), weights[i], rows.part(all_y, i));
  }
  for (std::size_t i = 0; i < groups_.size(); ++i) groups_[i].layer_->forward(calls[i]);
  rows.zero_padding(first.workspace(), all_y);
}

void GroupedLinear::backward(const TokenGroups& tokens, const TensorView& x,
                             const std::vector<LinearWeights>& weights, const TensorView& dy,
                             const TensorView& dx, const std::vector<LinearGrads>& grads) {
  const detail::ParallelLinear& first = *groups_.front().layer_;
  const GroupRows rows(tokens, groups_.size(), first.what());
  check_entries(weights.size(), "weights", groups_.size(), first.what());
  check_entries(grads.size(), "grads", groups_.size(), first.what());
  const TensorRef all_x = first.input_side(x, rows.total(), "x");
  const TensorRef all_dy = first.output_side(dy, rows.total(), "dy");
  const TensorRef all_dx = first.input_side(dx, rows.total(), "dx");
  first.check_apart(all_dx, "dx", {all_x, all_dy});

  std::vector<LinearCall> calls(groups_.size());
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    calls[i] = groups_[i].layer_->backward_call(rows.count(i), rows.part(all_x, i), weights[i],
                                                rows.part(all_dy, i), rows.part(all_dx, i), grads[i]);
  }
  for (std::size_t i = 0; i < groups_.size(); ++i) groups_[i].layer_->backward(calls[i]);
  rows.zero_padding(first.workspace(), all_dx);
}

Linear& GroupedLinear::group(std::int64_t index) {
  if (index < 0 || index >= std::ssize(groups_)) {
    fail("GroupedLinear::group: there is no group {}; the groups are 0 to {}", index,
         std::ssize(groups_) - 1);
  }
  return groups_[index];
}

}  // namespace fp8opt
