// The fused kernels that apply a rule. This text is part of fused.cpp.

// A bare register, because Real's members are compiled for no target and so cannot construct Highway's class.
struct RuleLanes {
  using Vector = decltype(Float::raw);
  using In = const Vector&;
  static void splat(Vector& out, float a) { out = hn::Set(FloatTag(), a).raw; }
  static void sub(Vector& out, In a, In b) { out = hn::Sub(Float{a}, Float{b}).raw; }
  static void mul(Vector& out, In a, In b) { out = hn::Mul(Float{a}, Float{b}).raw; }
  static void div(Vector& out, In a, In b) { out = hn::Div(Float{a}, Float{b}).raw; }
  static void sqrt(Vector& out, In a) { out = hn::Sqrt(Float{a}).raw; }
  static void add_product(Vector& sum, In a, In b) { sum = hn::MulAdd(Float{a}, Float{b}, Float{sum}).raw; }
  static void take_if_greater(Vector& out, In a, In b, In then) {
    out = hn::IfThenElse(hn::Gt(Float{a}, Float{b}), Float{then}, Float{out}).raw;
  }
};

using Number = Real<RuleLanes>;
using AdamW = AdamRule<true>;

HWY_INLINE Number number(Float lanes) {
  Number result;
  result.lanes = lanes.raw;
  return result;
}

HWY_INLINE Number number_at(const float* values) { return number(load_floats(values)); }
HWY_INLINE Float floats(const Number& number) { return Float{number.lanes}; }

// Each half of AdamW fetches half of the fp32 that lies ahead, so that all arrays stream at all times.
class FloatPrefetcher {
 public:
  HWY_INLINE FloatPrefetcher(const FusedTile& tile, int half) {
#pragma GCC unroll 3
    for (int array = 0; array < 3; ++array) {
      ahead_[array] = tile.arrays[array].codes + sizeof(float) * (kFusedTile + half * kFusedTile / 2);
    }
    has_master_ = tile.arrays[kMaster].is_in_place;
    has_moments_ = tile.arrays[1].is_in_place;
  }

  HWY_INLINE void fetch(std::ptrdiff_t index, bool may_have_moments) const {
    if (has_master_) fetch_from(ahead_[kMaster], index);
    if (may_have_moments && has_moments_) {
      fetch_from(ahead_[1], index);
      fetch_from(ahead_[2], index);
    }
  }

 private:
  static HWY_INLINE void fetch_from(const std::uint8_t* ahead, std::ptrdiff_t index) {
#pragma GCC unroll 2
    for (int line = 0; line < 2 * kRunLanes; line += 64) __builtin_prefetch(ahead + 2 * index + line);
  }

  const std::uint8_t* ahead_[3];
  bool has_master_;
  bool has_moments_;
};

// The first half of AdamW. In one loop, the root and the division make a chain too long for a processor to
// overlap. Even the root alone is taken a run late, when it has nothing to wait for.
template <class Grad, class M, class V>
__attribute__((flatten)) void advance_moments(FusedTile& tile) {
  const int blocks = tile.blocks;
  Widened<Grad> wide_grad;
  Widened<M> wide_m;
  Widened<V> wide_v;
  GradientReader<Grad> grad(tile, wide_grad);
  Reader<M> momenta(tile.arrays[1], blocks, wide_m);
  Reader<V> variances(tile.arrays[2], blocks, wide_v);
  float* const m = tile.arrays[1].values;
  float* const v = tile.arrays[2].values;
  float* const roots = tile.roots - kRunLanes;
  RuleStep<Number> step = step_in_lanes<Number>(tile.scalars.step);
  Run<Float> last_v = run_of([](int /*k*/) FP8OPT_INLINED { return splat(0); });
  const FloatPrefetcher prefetcher(tile, 0);
  BlockMaxima m_maxima(blocks);
  BlockMaxima v_maxima(blocks);
  for (int block = 0; block < blocks; ++block) {
    grad.begin(block);
    momenta.begin(block);
    variances.begin(block);
    // The rule only ever multiplies a moment by its beta, so a power-of-two scale can go in there for free.
    step.beta1 = number(momenta.times_scale(splat(tile.scalars.step.beta1)));
    step.beta2 = number(variances.times_scale(splat(tile.scalars.step.beta2)));
    Bits m_amax = splat_bits(0);
    Bits v_amax = splat_bits(0);
    for_each_run(block, [&](auto index) FP8OPT_INLINED {
      grad.prefetch(index);
      prefetcher.fetch(index, !M::kScaled);
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
        const std::ptrdiff_t i = index + k * kLanes;
        store_floats(square_root(last_v.of[k]), roots + i);
        Number state[] = {number(momenta.unscaled(i)), number(variances.unscaled(i))};
        AdamW::advance_moments(step, number(grad.value(i)), state);
        last_v.of[k] = floats(state[1]);
        store_floats(floats(state[0]), m + i);
        store_floats(floats(state[1]), v + i);
        m_amax = max_bits(m_amax, magnitude_bits(floats(state[0])));
        v_amax = hn::Max(v_amax, to_bits(floats(state[1])));  // unsigned, since only a NaN has a sign
      }
    });
    m_maxima.set(block, m_amax);
    v_maxima.set(block, magnitude_bits(to_float(v_amax)));
  }
  store_run(run_of([&](int k) FP8OPT_INLINED { return square_root(last_v.of[k]); }),
            roots + blocks * kStateBlock);
  if constexpr (M::kScaled) tile.arrays[1].amax = m_maxima.reduced();
  if constexpr (V::kScaled) tile.arrays[2].amax = v_maxima.reduced();
}

using Momentum = Form<Storage::momentum_8>;

// Arrays that are indexed stand apart from a step, so that its own members can live in registers.
struct StepScratch {
  BlockMaxima maxima;
  Widened<Momentum> widened;

  HWY_INLINE explicit StepScratch(int blocks) : maxima(blocks) {}
};

// A step returns a run of new masters, given a reader of the old ones. It has begin, end and finish, as a
// writer does.

// The second half of AdamW.
class AdamWeightStep : public NoHooks {
 public:
  HWY_INLINE AdamWeightStep(FusedTile& tile, StepScratch& /*scratch*/)
      : step_(step_in_lanes<Number>(tile.scalars.step)),
        m_(tile.arrays[1].values),
        roots_(tile.roots),
        prefetcher_(tile, 1) {}

  template <class Old>
  HWY_INLINE Run<Float> take(std::ptrdiff_t index, const Old& old) const {
    if constexpr (Old::kIsFloat) {
      prefetcher_.fetch(index, true);
    } else {
      old.prefetch(index);
    }
    return run_of([&](int k) FP8OPT_INLINED {
      const std::ptrdiff_t i = index + k * kLanes;
      Number weight = number(old.value(i));
      AdamW::advance_weight(step_, weight, number_at(m_ + i), number_at(roots_ + i));
      return floats(weight);
    });
  }

 private:
  RuleStep<Number> step_;
  const float* m_;
  const float* roots_;
  FloatPrefetcher prefetcher_;
};

class SgdStep : public NoHooks {
 public:
  HWY_INLINE SgdStep(FusedTile& tile, StepScratch& /*scratch*/)
      : step_(step_in_lanes<Number>(tile.scalars.step)), grads_(tile.grad.values) {}

  template <class Old>
  HWY_INLINE Run<Float> take(std::ptrdiff_t index, const Old& old) const {
    old.prefetch(index);
    return run_of([&](int k) FP8OPT_INLINED {
      Number weight = number(old.value(index + k * kLanes));
      SgdRule()(step_, weight, number_at(grads_ + index + k * kLanes), static_cast<Number*>(nullptr));
      return floats(weight);
    });
  }

 private:
  RuleStep<Number> step_;
  const float* grads_;
};

// A rule whose one slot is a momentum.
template <class Rule>
class MomentumStep : public Pending {
 public:
  HWY_INLINE MomentumStep(FusedTile& tile, StepScratch& scratch)
      : Pending(tile.arrays[1], scratch.maxima),
        rule_(*static_cast<const Rule*>(tile.functor)),
        step_(step_in_lanes<Number>(tile.scalars.step)),
        grads_(tile.grad.values),
        momenta_(tile.arrays[1], tile.blocks, scratch.widened) {}

  HWY_INLINE void begin(int block) {
    Pending::begin(block);
    momenta_.begin(block);
  }

  template <class Old>
  HWY_INLINE Run<Float> take(std::ptrdiff_t index, const Old& old) {
    old.prefetch(index);
    return run_of([&](int k) FP8OPT_INLINED {
      const std::ptrdiff_t i = index + k * kLanes;
      Number weight = number(old.value(i));
      Number m = number(momenta_.value(i));
      rule_(step_, weight, number_at(grads_ + i), &m);
      keep(i, floats(m));
      return floats(weight);
    });
  }

 private:
  Rule rule_;
  RuleStep<Number> step_;
  const float* grads_;
  Reader<Momentum> momenta_;
};

template <class Step, class Master, class Writer>
__attribute__((flatten)) void advance_master(FusedTile& tile) {
  const int blocks = tile.blocks;
  Widened<Master> widened;
  BlockMaxima maxima(blocks);
  StepScratch scratch(blocks);
  Reader<Master, Master::kCode == e4m3> old(tile.arrays[kMaster], blocks, widened);
  Step step(tile, scratch);
  Writer writer(tile, maxima);
  for (int block = 0; block < blocks; ++block) {
    old.begin(block);
    step.begin(block);
    writer.begin(block);
    for_each_run(block, [&](auto index) FP8OPT_INLINED { writer.store(index, step.take(index, old)); });
    step.end(block);
    writer.end(block);
  }
  step.finish();
  writer.finish();
}
