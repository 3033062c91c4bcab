// FLOPs by formula and by count, the peak rates of GPUs, and a meter that turns them into MFU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/detail/macros.h"
#include "fp8opt/report.h"
#include "fp8opt/tensor.h"

namespace fp8opt {

class FP8Optimizer;

// A GPT-style transformer. A zero takes the default named beside it.
struct ModelShape {
  std::int64_t layers = 0;
  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t vocabulary = 0;
  std::int64_t query_groups = 0;  // heads
  std::int64_t head_size = 0;     // hidden / heads
  std::int64_t ffn = 0;           // 4 * hidden
  bool gated = false;             // SwiGLU and the like

  std::int64_t moe_layers = 0;
  std::int64_t experts_per_token = 1;
  std::int64_t expert_ffn = 0;         // ffn
  std::int64_t experts = 0;            // for the routers' term
  std::int64_t shared_expert_ffn = 0;  // of a layer's shared experts together

  // For latent attention.
  std::int64_t value_head_size = 0;    // head_size
  std::int64_t attention_weights = 0;  // in one layer's projections: those of q, k, v and the output
};

enum class Pass : std::uint8_t { forward, training, training_with_recomputation };

// The FLOPs of a step. For each token they are as below, with sequence s, L layers of which Lm have experts,
// hidden size h, H heads of size d in G query groups, feed-forward size f, vocabulary V, and k of E experts
// of size fm beside shared ones of size fs. g is 3 for a gated unit and otherwise 2. c is 1 for a forward
// pass, 3 for training and 4 with recomputation.
struct Flops {
  double attention = 0;       // 4c L d (h (H + G) + H s)
  double mlp = 0;             // 2c g h ((L - Lm) f + Lm k fm)
  double logits = 0;          // 2 min(c, 3) h V
  double routers = 0;         // 2c Lm h E
  double shared_experts = 0;  // 2c g Lm h fs

  double total() const { return attention + mlp + logits + routers + shared_experts; }
};

// A multiply-add counts as two, and attention in full, not halved for causality.
FP8OPT_API Flops step_flops(const ModelShape& model, std::int64_t batch, std::int64_t sequence,
                            Pass pass = Pass::training);

// What one rank did in one step. Ranks that split a model also split its tokens and FLOPs.
struct StepWork {
  std::int64_t tokens = 0;
  double flops = 0;             // that the model needs; MFU counts these
  double recomputed_flops = 0;  // spent beyond them; HFU counts both
};

// Adds up the operations that really run. The products of layers.h count themselves.
class FP8OPT_API FlopCounter {
 public:
  // An m x k matrix times a k x n one.
  void add_product(std::int64_t m, std::int64_t n, std::int64_t k);
  void add(double flops);
  // An operation of unknown cost, which shows how complete the count is.
  void add_untracked() { ++untracked_; }
  // While this is on, operations count as recomputation.
  void set_recomputing(bool recomputing) { recomputing_ = recomputing; }

  std::int64_t tracked() const { return tracked_; }
  std::int64_t untracked() const { return untracked_; }
  StepWork work(std::int64_t tokens) const { return {tokens, flops_, recomputed_flops_}; }
  void reset() { *this = {}; }

 private:
  double flops_ = 0;
  double recomputed_flops_ = 0;
  std::int64_t tracked_ = 0;
  std::int64_t untracked_ = 0;
  bool recomputing_ = false;
};

// Dense rates in TFLOP/s, with fp32 accumulation; 0 where the hardware lacks the type. NVIDIA's pages often
// print the sparse rate, which is twice as high.
struct FP8OPT_API Gpu {
  std::string name;
  int compute_capability = 0;  // 90 is 9.0
  double fp32 = 0;             // without tensor cores
  double tf32 = 0;
  double fp16 = 0;
  double bf16 = 0;
  double fp8 = 0;
  double fp4 = 0;

  // V100, A100, A10, A10G, L40S, RTX 4090, H100, H200, B200 and GB200, from third-party quotations of their
  // data sheets.
  static std::vector<Gpu> built_in();
  // By the name that the driver reports, or a short one such as "h100". Apart from brand and memory size the
  // whole name has to match, so a MIG slice is unknown. `own` is searched first.
  static std::optional<Gpu> named(const std::string& name, const std::vector<Gpu>& own = {});

  // In FLOP/s.
  std::optional<double> peak(DType dtype) const;
};

// The steps since the last report, summed over the ranks.
struct Throughput {
  std::int64_t step = 0;  // how many the meter has seen in all
  std::int64_t steps = 0;
  double seconds = 0;  // on the slowest rank
  double steps_per_second = 0;
  double tokens_per_second = 0;
  double flops_per_second = 0;
  std::optional<double> mfu{};  // a fraction; absent unless every rank knows its peak
  std::optional<double> hfu{};
  std::vector<StepReport> reports;  // of these steps, if step() was given the optimizer
};

// Each line of the JSON Lines file has a `kind`. A "step" has the fields of StepReport that apply, with
// `tensor_norms` as an object of the 1024 largest, and `tensor_norms_left_out` for any others. A "throughput"
// has the numbers of Throughput. A value that is not finite is null. If a write fails, the meter logs it once
// and training goes on.
struct MeterOptions {
  std::int64_t every = 10;                          // steps between reports
  std::optional<double> peak_flops{};               // of this rank's device, in FLOP/s
  std::function<void(const Throughput&)> callback;  // called on every rank
  std::string jsonl_path;                           // rank 0 appends a line for each step and each report
  std::function<double()> clock;                    // in seconds; a steady clock by default
};

// Times steps from its construction on. It waits for the context's stream and talks to the other ranks only
// when it reports, so every rank makes the same calls.
class FP8OPT_API ThroughputMeter {
 public:
  explicit ThroughputMeter(MeterOptions options, const Context& context = {});
  ThroughputMeter(ThroughputMeter&&) noexcept;
  ThroughputMeter& operator=(ThroughputMeter&&) noexcept;
  ~ThroughputMeter();

  // Call after each step or forward-only pass. Every `every` calls it reports.
  std::optional<Throughput> step(const StepWork& work, const FP8Optimizer* optimizer = nullptr);
  // Reports the steps left over, if there are any.
  std::optional<Throughput> flush(const FP8Optimizer* optimizer = nullptr);

  // Time between these two, for validation or a save, is not counted. Both wait for the stream.
  void pause();
  void resume();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace fp8opt
