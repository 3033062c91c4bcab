#include "layers/parallel_linear.h"

#include <climits>
#include <utility>
#include <vector>

#include "base/text.h"
#include "fp8opt/communicator.h"

namespace fp8opt::detail {
namespace {

TensorParallel checked_parallel(const TensorParallel& parallel, const Context& context,
                                const std::string& what) {
  if (parallel.split == Split::none) {
    if (parallel.sequence_parallel) fail("{}: sequence parallelism needs a column or a row split", what);
    return parallel;
  }
  if (parallel.ranks == nullptr) {
    fail(
        "{}: TensorParallel::split is set, but TensorParallel::ranks is null; give it the communicator of "
        "the ranks that share the layer",
        what);
  }
  if (parallel.ranks->backend() != context.backend) {
    fail(
        "{}: TensorParallel::ranks and the LayerWorkspace are for different backends; both must be for the "
        "CPU, or both for CUDA",
        what);
  }
  return parallel;
}

std::int64_t share_of(std::int64_t features, const char* name, bool split, const TensorParallel& parallel,
                      const std::string& what) {
  if (features < 1 || features > INT_MAX)
    fail("{}: {} is {}, not from 1 to {}", what, name, features, INT_MAX);
  const int parts = split ? parallel.ranks->size() : 1;
  if (features % parts != 0)
    fail("{}: {} is {}, which is not divisible by the {} tensor-parallel ranks", what, name, features, parts);
  return features / parts;
}

// The same memory, with its elements in rows of another length.
TensorRef reshaped(TensorRef matrix, std::int64_t rows) {
  matrix.cols = matrix.size() / rows;
  matrix.rows = rows;
  return matrix;
}

}  // namespace

ParallelLinear::ParallelLinear(std::shared_ptr<Workspace> workspace, const LinearOptions& options)
    : workspace_(std::move(workspace)),
      what_(options.name.empty() ? "linear layer" : "layer " + quote(options.name)),
      parallel_(checked_parallel(options.parallel, workspace_->context(), what_)),
      in_(share_of(options.in_features, "in_features", parallel_.split == Split::row, parallel_, what_)),
      out_(
          share_of(options.out_features, "out_features", parallel_.split == Split::column, parallel_, what_)),
      local_(*workspace_, options, in_, out_, what_) {}

TensorRef ParallelLinear::checked(const TensorView& view, std::int64_t rows, std::int64_t cols,
                                  const char* name) const {
  if (view.empty()) return {.rows = rows, .cols = cols};
  const std::string what = what_ + ", " + name;
  const TensorRef tensor = make_ref(view, {rows, cols}, what);
  if (tensor.size() != 0) workspace_->device()->check_pointers(tensor, what);
  return tensor;
}

TensorRef ParallelLinear::plain(const TensorView& view, std::int64_t rows, std::int64_t cols,
                                const char* name) const {
  const TensorRef tensor = checked(view, rows, cols, name);
  if (!is_plain(tensor)) {
    fail("{}: {} must be f32, f16 or bf16 without scales, but is {}{}", what_, name, name_of(tensor.dtype),
         is_narrow(tensor.dtype) ? "" : " with scales");
  }
  return tensor;
}

std::int64_t ParallelLinear::rows_on(Split unsplit_side, std::int64_t tokens) const {
  if (tokens < 0 || tokens > INT_MAX) fail("{}: tokens is {}, not from 0 to {}", what_, tokens, INT_MAX);
  if (!parallel_.sequence_parallel || parallel_.split != unsplit_side) return tokens;
  const int ranks = parallel_.ranks->size();
  if (tokens % ranks != 0)
    fail("{}: tokens is {}, which is not divisible by the {} sequence-parallel ranks", what_, tokens, ranks);
  return tokens / ranks;
}

TensorRef ParallelLinear::input_side(const TensorView& view, std::int64_t tokens, const char* name) const {
  return plain(view, rows_on(Split::column, tokens), in_, name);
}

TensorRef ParallelLinear::output_side(const TensorView& view, std::int64_t tokens, const char* name) const {
  return plain(view, rows_on(Split::row, tokens), out_, name);
}

void ParallelLinear::check_apart(const TensorRef& result, const char* name,
                                 std::initializer_list<TensorRef> others) const {
  for (const TensorRef& other : others) {
    if (codes_overlap(result, other))
      fail("{}: {} overlaps another argument in memory; give it a buffer of its own", what_, name);
  }
}

LinearCall ParallelLinear::common_call(std::int64_t tokens, const TensorView& x, const LinearWeights& weights,
                                       const TensorView& y, const char* y_name) const {
  workspace().backend().require_no_capture();
  const LinearCall call{.x = input_side(x, tokens, "x"),
                        .weight = checked(weights.weight, out_, in_, "the weight"),
                        .transposed = checked(weights.transposed, in_, out_, "the transposed weight"),
                        .bias = plain(weights.bias, 1, out_, "the bias"),
                        .y = output_side(y, tokens, y_name)};
  if (call.weight.empty()) fail("{}: the weight is null", what_);
  if (tokens > 0 && (call.x.empty() || call.y.empty())) {
    fail("{}: {} is null, but there are {} tokens", what_, call.x.empty() ? "x" : y_name, tokens);
  }
  local_.check_weight(call.weight);
  local_.check_weight(call.transposed);
  return call;
}

LinearCall ParallelLinear::forward_call(std::int64_t tokens, const TensorView& x,
                                        const LinearWeights& weights, const TensorView& y) const {
  const LinearCall call = common_call(tokens, x, weights, y, "y");
  check_apart(call.y, "y", {call.x, call.weight, call.bias});
  return call;
}

LinearCall ParallelLinear::backward_call(std::int64_t tokens, const TensorView& x,
                                         const LinearWeights& weights, const TensorView& dy,
                                         const TensorView& dx, const LinearGrads& grads) const {
  LinearCall call = common_call(tokens, x, weights, dy, "dy");
  call.dx = input_side(dx, tokens, "dx");
  call.weight_grad = plain(grads.weight, out_, in_, "the weight's gradient");
  call.bias_grad = plain(grads.bias, 1, out_, "the bias's gradient");
  call.accumulate = grads.accumulate;
  check_apart(call.dx, "dx", {call.x, call.y, call.weight, call.transposed, call.weight_grad});
  check_apart(call.weight_grad, "the weight's gradient", {call.x, call.y, call.weight, call.bias_grad});
  check_apart(call.bias_grad, "the bias's gradient", {call.x, call.y, call.weight, call.dx});
  return call;
}

void ParallelLinear::forward(LinearCall call) {
  if (call.x.rows == 0) return;
  const Scratch::Scope scope(workspace_->scratch());
  if (parallel_.split != Split::row) {
    call.x = gather_tokens(call.x);
    local_.forward(call);
    return;
  }
  const TensorRef y = std::exchange(call.y, partial_sums_for(call.y));
  if (parallel_.ranks->rank() != 0) call.bias = {};
  local_.forward(call);
  reduce(call.y, y);
}

void ParallelLinear::backward(LinearCall call) {
  const Scratch::Scope scope(workspace_->scratch());
  TensorRef& unsplit = parallel_.split == Split::row ? call.y : call.x;
  unsplit = gather_tokens(unsplit);
  if (parallel_.split != Split::column || call.dx.empty() || call.dx.rows == 0) {
    local_.backward(call);
    return;
  }
  const TensorRef dx = std::exchange(call.dx, partial_sums_for(call.dx));
  local_.backward(call);
  reduce(call.dx, dx);
}

TensorRef ParallelLinear::gather_tokens(const TensorRef& own) {
  if (!parallel_.sequence_parallel || own.rows == 0) return own;
  Communicator& ranks = *parallel_.ranks;
  const TensorRef all = workspace_->scratch().take(own.rows * ranks.size(), own.cols, {own.dtype});
  workspace_->device()->copy(rows_of(all, own.rows * ranks.rank(), own.rows).data, own.data, bytes_of(own));
  ranks.all_gather(all.data, bytes_of(own), workspace_->context().stream);
  return all;
}

// In fp32, for all the tokens. Rows of zeros follow, up to a multiple of the ranks.
TensorRef ParallelLinear::partial_sums_for(const TensorRef& result) {
  const int ranks = parallel_.ranks->size();
  const std::int64_t tokens = parallel_.sequence_parallel ? result.rows * ranks : result.rows;
  const TensorRef sums = workspace_->scratch().take(round_up(tokens, ranks), result.cols, {});
  workspace_->zero(rows_of(sums, tokens, sums.rows - tokens));
  return rows_of(sums, 0, tokens);
}

// Each rank adds up one share of the rows, so that all end with the same bits.
void ParallelLinear::reduce(const TensorRef& partial_sums, const TensorRef& result) {
  Communicator& ranks = *parallel_.ranks;
  Scratch& scratch = workspace_->scratch();
  Device& device = *workspace_->device();
  void* stream = workspace_->context().stream;
  const std::int64_t share = ceil_div(partial_sums.rows, ranks.size());
  const auto part = [&](const TensorRef& matrix, int rank) { return rows_of(matrix, rank * share, share); };

  const TensorRef received = scratch.take(share * ranks.size(), result.cols, {});
  const std::size_t bytes = bytes_of(part(received, 0));
  std::vector<Transfer> sends, receives;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    if (peer == ranks.rank()) continue;
    sends.push_back({peer, part(partial_sums, peer).data, bytes});
    receives.push_back({peer, part(received, peer).data, bytes});
  }
  device.copy(part(received, ranks.rank()).data, part(partial_sums, ranks.rank()).data, bytes);
  ranks.exchange(sends, receives, stream);

  const TensorRef terms = reshaped(received, ranks.size());
  if (parallel_.sequence_parallel) {
    workspace_->sum_rows(terms, reshaped(result, 1), false);
    return;
  }
  const TensorRef gathered = scratch.take(received.rows, result.cols, {result.dtype});
  workspace_->sum_rows(terms, reshaped(part(gathered, ranks.rank()), 1), false);
  ranks.all_gather(gathered.data, bytes_of(part(gathered, 0)), stream);
  device.copy(result.data, gathered.data, bytes_of(result));
}

}  // namespace fp8opt::detail
