#pragma once

#include <string>
#include <vector>

#include "checkpoint/io/reader.h"
#include "comm/host_collectives.h"
#include "fp8opt/checkpoint.h"
#include "runtime/parameters/parameter_table.h"

namespace fp8opt::detail {

// Pairs the model's parameters with a checkpoint's tensors. Every rank makes these calls together.
class Matching {
 public:
  struct Pair {
    const Entry* entry;
    const TensorRecord* record;

    bool has_grown() const { return record->shape != entry->whole_shape(); }
  };

  // Fills in the report's lists of what was left out, and of what has grown.
  Matching(const ParameterTable& table, const HostCollectives& world, const CheckpointReader& reader,
           bool grow_rows, LoadReport& report);

  const std::vector<Pair>& pairs() const { return pairs_; }

  // A tied weight may have been saved under several of its names. These add the copies to what is verified,
  // and then list as extra those that differ from the one that is loaded.
  void select_copies(Selection& selection) const;
  void compare_copies();

  // Empty if everything fits.
  std::string misfits() const;

 private:
  struct Copy {
    Pair loaded;
    const TensorRecord* other;
  };

  std::vector<const TensorRecord*> records_of(const Entry& entry) const;
  void match(const Entry& entry, std::vector<std::uint64_t>& uses);
  bool is_equal(const Copy& copy) const;
  std::size_t index_of(const TensorRecord* record) const {
    return record - reader_.manifest().tensors.data();
  }

  const HostCollectives& world_;
  const CheckpointReader& reader_;
  bool grow_rows_;
  bool could_grow_ = false;
  LoadReport& report_;
  std::vector<Pair> pairs_;
  std::vector<Copy> copies_;
  std::vector<std::string> shape_changes_;
  std::vector<std::string> unequal_copies_;
};

}  // namespace fp8opt::detail
