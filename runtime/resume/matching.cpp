#include "runtime/resume/matching.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/reshard/transfer.h"
#include "runtime/resume/name_list.h"
#include "runtime/resume/new_rows.h"
#include "runtime/resume/saved_part.h"

namespace fp8opt::detail {
namespace {

Region saved_region(const Entry& entry, const TensorRecord& record) {
  return {entry.placement, saved_elements(entry, record, entry.weight.all())};
}

}  // namespace

Matching::Matching(const ParameterTable& table, const HostCollectives& world, const CheckpointReader& reader,
                   bool grow_rows, LoadReport& report)
    : world_(world), reader_(reader), grow_rows_(grow_rows), report_(report) {
  const std::vector<TensorRecord>& records = reader.manifest().tensors;
  std::vector<std::uint64_t> uses(records.size());
  for (const Entry& entry : table.entries()) match(entry, uses);
  uses = world.sum(std::move(uses));
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] == 0) report_.extra.push_back(label_of(records[index].key()));
  }
}

// One with moments comes first. A file from PyTorch has the weight under both names, and the moments under
// one.
std::vector<const TensorRecord*> Matching::records_of(const Entry& entry) const {
  std::vector<const TensorRecord*> records;
  const auto add = [&](const std::string& name) {
    const TensorRecord* record = reader_.find({name, entry.parameter.expert});
    if (record != nullptr && std::ranges::count(records, record) == 0) records.push_back(record);
  };
  add(entry.parameter.name);
  std::ranges::for_each(entry.aliases, add);
  const auto trained = std::ranges::find(records, false, &TensorRecord::frozen);
  if (trained != records.end()) std::swap(*trained, records.front());
  return records;
}

void Matching::match(const Entry& entry, std::vector<std::uint64_t>& uses) {
  const Parameter& parameter = entry.parameter;
  const std::vector<std::int64_t>& shape = entry.whole_shape();
  const auto label = [&] { return label_of({parameter.name, parameter.expert}); };

  const std::vector<const TensorRecord*> records = records_of(entry);
  const TensorRecord* record = records.empty() ? nullptr : records.front();
  if (record != nullptr) uses[index_of(record)] = 1;
  const auto fits = [&](const TensorRecord* each) {
    return each->shape == record->shape && covers(*each, saved_region(entry, *each));
  };
  const bool has_grown = record != nullptr && has_gained_rows(record->shape, shape);
  if (record != nullptr && record->shape != shape && !(has_grown && grow_rows_)) {
    could_grow_ = could_grow_ || has_grown;
    report_.reshaped.push_back(label());
    shape_changes_.push_back(
        fmt::format("{} is {} there and {} here", label(), shape_text(record->shape), shape_text(shape)));
  } else if (record != nullptr && fits(record)) {
    pairs_.push_back({&entry, record});
    if (has_grown) report_.grown.push_back(label());
    for (const TensorRecord* other : records) {
      if (other == record || !fits(other)) continue;
      uses[index_of(other)] = 1;
      copies_.push_back({pairs_.back(), other});
    }
  } else if (is_saved(entry)) {
    report_.missing.push_back(label());
  }
}

void Matching::select_copies(Selection& selection) const {
  for (const Copy& copy : copies_) {
    selection.add(*copy.loaded.record);
    selection.add(*copy.other);
  }
}

bool Matching::is_equal(const Copy& copy) const {
  const Manifest& manifest = reader_.manifest();
  const TensorRecord& loaded = *copy.loaded.record;
  const bool has_moments = report_.optimizer_state && copy.loaded.entry->plan >= 0 && !copy.other->frozen;
  if (has_moments && loaded.counts.updates != copy.other->counts.updates) return false;
  for (std::size_t role = 0; role <= (has_moments ? manifest.slots(loaded).size() : 0); ++role) {
    if (!same_values(reader_, loaded, *copy.other, role, saved_region(*copy.loaded.entry, loaded)))
      return false;
  }
  return true;
}

void Matching::compare_copies() {
  const std::vector<TensorRecord>& records = reader_.manifest().tensors;
  std::vector<std::uint64_t> differences(records.size());
  for (const Copy& copy : copies_) {
    if (!is_equal(copy)) differences[index_of(copy.other)] = 1;
  }
  differences = world_.sum(std::move(differences));
  for (std::size_t index = 0; index < differences.size(); ++index) {
    if (differences[index] == 0) continue;
    unequal_copies_.push_back(label_of(records[index].key()));
    report_.extra.push_back(unequal_copies_.back());
  }
}

std::string Matching::misfits() const {
  std::vector<std::string> parts;
  if (!report_.missing.empty()) parts.push_back("Missing from it: " + name_list(report_.missing));
  if (!report_.extra.empty()) parts.push_back("Extra in it: " + name_list(report_.extra));
  if (!unequal_copies_.empty()) {
    parts.push_back("Tied to another weight here, but with other values or moments there: " +
                    name_list(unequal_copies_));
  }
  if (!shape_changes_.empty()) parts.push_back("Reshaped: " + name_list(shape_changes_));
  if (could_grow_) parts.emplace_back("LoadOptions::grow_rows would load those that have only gained rows");
  return fmt::format("{}", fmt::join(parts, ". "));
}

}  // namespace fp8opt::detail
