// The work that reductions and gathers give a backend, as plain data. Pointers are in the backend's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/report.h"
#include "tensor/device.h"

namespace fp8opt::detail {

// The last entry that starts at or before `position`.
template <class Entry>
FP8OPT_HOST_DEVICE std::int64_t entry_at(const Entry* entries, std::int64_t count, std::int64_t position) {
  FP8OPT_CHECK(count > 0 && entries[0].start <= position);
  Range candidates{0, count};
  while (candidates.size() > 1) {
    const std::int64_t middle = candidates.begin + candidates.size() / 2;
    (entries[middle].start <= position ? candidates.begin : candidates.end) = middle;
  }
  return candidates.begin;
}

// The gradient of each parameter, which may be one field of a larger record.
struct GradientTable {
  TensorRef* first = nullptr;
  std::size_t stride = sizeof(TensorRef);

  FP8OPT_HOST_DEVICE TensorRef& operator[](std::int64_t parameter) const {
    return *reinterpret_cast<TensorRef*>(reinterpret_cast<char*>(first) + parameter * stride);
  }
};

// One round of a line that is cut into a shard for each peer: up to `length` of every shard.
struct Bucket {
  const std::int64_t* cuts;
  int peers;
  int self;
  std::int64_t offset;
  std::int64_t length;

  FP8OPT_HOST_DEVICE Range part_of(int peer) const {
    const std::int64_t begin = cuts[peer] + offset;
    const std::int64_t end = begin + length < cuts[peer + 1] ? begin + length : cuts[peer + 1];
    return {begin, end < begin ? begin : end};
  }
};

inline constexpr int kWireBlock = 128;
static_assert(kWireBlock == kStateBlock, "messages have Scaling::flat_128, and are cut where shards are");

// Formats with a narrow range travel with a scale for each block, so that nothing saturates.
FP8OPT_HOST_DEVICE constexpr bool wire_has_scales(DType wire) {
  return wire != DType::f32 && wire != DType::bf16;
}

FP8OPT_HOST_DEVICE constexpr std::int64_t wire_bytes(DType wire, std::int64_t count) {
  FP8OPT_CHECK(count % kWireBlock == 0);
  return code_bytes(wire, count) + (wire_has_scales(wire) ? count / kWireBlock : 0);
}

// Part of a line as it lies in memory: the codes, then the scales.
FP8OPT_HOST_DEVICE inline TensorRef wire_ref(DType wire, std::uint8_t* memory, Range part) {
  TensorRef tensor{.data = memory, .first = part.begin, .rows = 1, .cols = part.end, .dtype = wire};
  if (wire_has_scales(wire)) {
    tensor.scaling = Scaling::flat_128;
    tensor.kept = scaled_storage(wire);
    tensor.block_scales = memory + code_bytes(wire, part.size());
  }
  return tensor;
}

// A share of the tensor that starts at `start` on that line, indexed like the tensor. An empty share still
// has an address, to count as present.
inline TensorRef tensor_on_line(const TensorRef& line, std::int64_t start, Range share,
                                const TensorRef& like) {
  TensorRef tensor = line;
  tensor.first = share.begin;
  tensor.rows = like.rows;
  tensor.cols = like.cols;
  if (share.empty()) return tensor;
  tensor.data = line.codes_at(start + share.begin);
  if (line.block_scales != nullptr) tensor.block_scales = line.flat_scale_at(start + share.begin);
  return tensor;
}

// A message for, or from, each peer.
struct PeerSlots {
  std::uint8_t* memory;
  std::int64_t stride;

  FP8OPT_HOST_DEVICE std::uint8_t* operator[](int peer) const { return memory + peer * stride; }
};

// A gradient's place on a line. It reaches to the next entry's start, padded with zeros or cut short.
struct LineEntry {
  std::int64_t start;
  std::int32_t parameter;
  std::uint32_t tensor;
};

// What the data-parallel ranks have for a tensor; the maximum over them counts.
inline constexpr std::uint32_t kGradientAbsent = 0;
inline constexpr std::uint32_t kGradientPresent = 1;
inline constexpr std::uint32_t kGradientNotFinite = 2;

// Where a rank notes what it has sent.
struct GradientNotes {
  std::uint32_t* status = nullptr;           // by tensor; null if nobody asks
  std::uint32_t* first_nonfinite = nullptr;  // the complement of the lowest such tensor

  FP8OPT_HOST_DEVICE void note_nonfinite(std::uint32_t tensor) const {
    if (status == nullptr) return;
    raise_atomically(status[tensor], kGradientNotFinite);
    raise_atomically(*first_nonfinite, ~tensor);
  }
};

// Encodes each peer's part of the bucket into that peer's slot. An absent gradient gives zeros.
struct PackJob {
  Bucket bucket;
  const LineEntry* entries;
  std::int64_t entry_count;
  GradientTable gradients;
  DType wire;
  PeerSlots slots;
  GradientNotes notes{};
};

// The same for one gradient, which it also notes as present.
struct PutJob {
  Bucket bucket;
  Range peers;    // whose parts it reaches into
  Range on_line;  // with its padding
  std::uint32_t tensor;
  TensorRef gradient;
  bool adds;  // to what the slots have of it, as a tied weight's second gradient does
  DType wire;
  PeerSlots slots;
  GradientNotes notes;

  FP8OPT_HOST_DEVICE Range part_of(int peer) const {
    const Range part = bucket.part_of(peer);
    return {part.begin > on_line.begin ? part.begin : on_line.begin,
            part.end < on_line.end ? part.end : on_line.end};
  }
};

// How far a held sum has got in this step. It lies beside the sum, so that the replays of a graph count too.
struct HeldCount {
  std::int64_t elements;  // of a gradient that comes in pieces
  std::uint32_t gradients;
  std::uint32_t finished_blocks;  // of threads; 0 between launches
};

// Adds a range of a gradient into the library's sum, rounding without bias. A step's first one replaces the
// sum.
// The noise depends only on the seed, the parameter, the step, the addition and the element, so the order of
// the parameters changes no bit. There is no bias down to 2^-24 of a block's largest value in E4M3, and to
// 2^-28 in FP16.
struct HoldJob {
  TensorRef gradient;
  TensorRef sum;
  Range range;
  std::int64_t whole_size;  // of all the ranges that make up this gradient
  HeldCount* count;
  const std::uint64_t* seed;
  const StepCounts* steps;
  std::uint64_t noise_id;
  Placement placement;

  FP8OPT_HOST_DEVICE NoiseKey noise(std::uint32_t gradients_before) const {
    return noise_key(*seed, mix64(noise_id + gradients_before + 1), steps->applied + steps->skipped);
  }

  // Once, when all of the range has been added.
  FP8OPT_HOST_DEVICE void finish() const {
    count->elements += range.size();
    if (count->elements != whole_size) return;
    count->elements = 0;
    ++count->gradients;
  }
};

// Adds every peer's copy of this rank's part, in fp32 and in the order of the peers, and divides.
struct AverageJob {
  Bucket bucket;
  DType wire;
  PeerSlots sent;  // still holds this rank's own copy
  PeerSlots received;
  float divisor;
  TensorRef mean;  // indexed like the line

  FP8OPT_HOST_DEVICE TensorRef term(int peer) const {
    return wire_ref(wire, peer == bucket.self ? sent[peer] : received[peer], bucket.part_of(bucket.self));
  }
};

// Rows of bytes that lie one after another on a line.
struct CopySpan {
  std::int64_t start;
  std::int64_t bytes;
  std::uint8_t* address;
  std::int64_t row_bytes;
  std::int64_t row_stride;

  FP8OPT_HOST_DEVICE std::uint8_t* at(std::int64_t offset) const {
    return offset < row_bytes ? address + offset
                              : address + offset / row_bytes * row_stride + offset % row_bytes;
  }
};

// Spans start, and buckets are cut, on multiples of this.
inline constexpr int kCopyAlignment = 16;

// Copies this rank's part of the bucket into its slot, or the other peers' parts out of theirs.
struct CopyJob {
  Bucket bucket;
  const CopySpan* spans;
  std::int64_t span_count;
  PeerSlots slots;
  bool outgoing;

  FP8OPT_HOST_DEVICE int part_count() const { return outgoing ? 1 : bucket.peers - 1; }
  FP8OPT_HOST_DEVICE int peer_of(std::int64_t part) const {
    return static_cast<int>((bucket.self + (outgoing ? 0 : 1 + part)) % bucket.peers);
  }
};

}  // namespace fp8opt::detail
