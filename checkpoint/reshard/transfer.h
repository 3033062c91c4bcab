// Turns a saved array into any elements of its tensor, as floats or as a piece of any place and format.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "checkpoint/io/reader.h"
#include "checkpoint/reshard/overlap.h"

namespace fp8opt::detail {

// Codes are copied as they are wherever the format and the cut of the tensor have stayed the same. Otherwise
// the values are rounded once, to nearest.
// For packed moments, one rounding of m is up to 1/15 of the largest m / sqrt(v) in its block, times the
// element's own sqrt(v). A step pays for such an error in the master, but a load does not, so the weight may
// end up that share of lr * beta1 / (1 - beta1) away, once.
class ArrayTransfer {
 public:
  // `target`, which has to outlive it, gives the elements that are wanted, and `layout` the format. Its
  // tensor may have more rows than the saved one. The layout's memory is not touched; a scale_inv only says
  // that the format has a scale for the whole tensor.
  ArrayTransfer(const CheckpointReader& reader, const TensorRecord& tensor, std::size_t role,
                const Cut& target, const TensorRef& layout);

  // Whether it will read this piece of the tensor.
  bool reads(const Piece& piece) const;

  // For a layout with a scale_inv: the saved one, if the codes keep it.
  std::optional<float> kept_scale_inv() const { return kept_scale_inv_; }
  // Of the whole saved tensor, from which a caller chooses a new scale.
  float amax() const;

  // For packed moments: the saved offset, if they were saved packed.
  std::optional<float> kept_root_offset() const;

  struct Encoding {
    std::optional<float> scale{};  // for a layout with a scale_inv
    float root_offset = 0;         // for packed moments; the kept one if there is one
  };

  using Deliver = std::function<void(const HostChunk&)>;

  // These deliver in order. The second stops at `end`, which is the range's own or that of a block.
  void run(const Encoding& encoding, const Deliver& deliver) const {
    run(encoding, target_.range.end, deliver);
  }
  void run(const Encoding& encoding, std::int64_t end, const Deliver& deliver) const;

 private:
  bool lines_up(const Cut& saved) const;
  bool same_format(const Piece& piece) const;
  std::vector<const Piece*> find_verbatim() const;
  std::optional<float> find_kept_scale_inv() const;
  void copy(Range wanted, const Deliver& deliver) const;
  void convert(const Encoding& encoding, Range wanted, const Deliver& deliver) const;
  void pack(float root_offset, Range wanted, const Deliver& deliver) const;

  const CheckpointReader& reader_;
  const TensorRecord& tensor_;
  std::size_t role_;
  const Cut& target_;
  TensorRef layout_;
  std::vector<const Piece*> verbatim_;  // in order; empty if values have to be converted
  std::optional<float> kept_scale_inv_;
};

// The values of any elements, from whichever pieces hold them. For a range of the whole tensor, pass
// {{}, range}. Throws CheckpointError if some were not saved.
void read_floats(const CheckpointReader& reader, const TensorRecord& tensor, std::size_t role,
                 const Region& wanted, float* values);

// Whether the checkpoint holds all of these elements.
bool covers(const TensorRecord& tensor, const Region& wanted);

// Whether two tensors of one shape have the same values in an array's elements `wanted`, which both hold.
bool same_values(const CheckpointReader& reader, const TensorRecord& a, const TensorRecord& b,
                 std::size_t role, const Region& wanted);

}  // namespace fp8opt::detail
