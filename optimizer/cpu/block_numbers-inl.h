// Vector operations on BlockNumbers. This text is part of a file of kernels, which first says how many
// blocks they take together, as kBlocks.

static_assert(kBlocks <= kMostLanes);

HWY_INLINE Bits load_bits(const void* from) { return to_bits(load_floats(from)); }
HWY_INLINE void store_bits(Bits bits, void* to) { store_floats(to_float(bits), to); }

HWY_INLINE Bits bits_of(const BlockNumbers& numbers, int block) { return splat_bits(numbers.of[block]); }
HWY_INLINE Float float_of(const BlockNumbers& numbers, int block) {
  return to_float(bits_of(numbers, block));
}

// make(first) gives the numbers of the blocks from `first` on.
template <class Make>
HWY_INLINE BlockNumbers for_all_blocks(const Make& make) {
  BlockNumbers numbers;
#pragma GCC unroll 16
  for (int first = 0; first < kBlocks; first += kLanes) store_bits(make(first), numbers.of + first);
  return numbers;
}

template <class Function>
HWY_INLINE BlockNumbers mapped(const BlockNumbers& numbers, const Function& function) {
  return for_all_blocks([&](int first) HWY_ATTR { return function(load_bits(numbers.of + first)); });
}

HWY_INLINE void store_scales(const BlockNumbers& codes, std::uint8_t* scales, int blocks) {
  std::uint8_t bytes[kMostLanes];
  for (int first = 0; first < kBlocks; first += kLanes)
    store_bytes(load_bits(codes.of + first), bytes + first);
  if (HWY_LIKELY(blocks == kBlocks)) {
    std::memcpy(scales, bytes, kBlocks);
  } else {
    // Neighbouring scales may be another thread's. A call of memcpy would cost the caller its registers.
    for (int block = 0; block < kBlocks - 1; ++block) {
      if (block < blocks) scales[block] = bytes[block];
    }
  }
}

// A vector for each block. Reducing all together keeps each one full.
class BlockMaxima {
 public:
  HWY_INLINE explicit BlockMaxima(int blocks) {
    for (int block = blocks; block < kBlocks; ++block) lanes_[block] = splat_bits(0);
  }

  HWY_INLINE void set(int block, Bits lanes) { lanes_[block] = lanes; }

  HWY_INLINE BlockNumbers reduced() const {
    return for_all_blocks([&](int first) HWY_ATTR { return reduced_from<kLanes>(first); });
  }

 private:
  template <int Count>
  HWY_INLINE Bits reduced_from(int first) const {
    if constexpr (Count == 1) {
      return lanes_[first];
    } else if constexpr (Count > kBlocks) {
      const Bits all = reduced_from<Count / 2>(first);
      return max_of_neighbours(all, all);
    } else {
      return max_of_neighbours(reduced_from<Count / 2>(first), reduced_from<Count / 2>(first + Count / 2));
    }
  }

  Bits lanes_[kBlocks];
};
