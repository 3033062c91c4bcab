// A Config in the making, with the origin of each field and the notices so far.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "fp8opt/config.h"
#include "runtime/config/conversions.h"
#include "runtime/config/document/entry.h"

namespace fp8opt::detail {

inline constexpr const char* kDeepSpeedDefault = "DeepSpeed's default";

class Reading {
 public:
  Reading() = default;
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;

  Config& config() { return config_; }

  // Whether there is a value to read. An "auto" is remembered, and fails finish().
  bool given(const ConfigEntry& entry);

  // Reads a field of config(), if the entry is given.
  template <class T>
  bool take(const ConfigEntry& entry, T& field) {
    if (!given(entry)) return false;
    read(entry, field);
    set_origin(&field, entry.origin());
    return true;
  }

  template <class T, class U>
  void assign(T& field, const U& value, std::string origin) {
    field = value;
    set_origin(&field, std::move(origin));
  }

  void set_origin(const void* field, std::string origin) { origins_[field] = std::move(origin); }
  // For a part of a field, by the name that Config::validate gives it, such as "lr of group 'a'".
  void set_origin_of_part(std::string name, std::string origin) {
    part_origins_[std::move(name)] = std::move(origin);
  }
  // Gives the origin to each field that differs from `before`.
  void attribute_changes(Config before, const std::string& origin);

  void notice(std::string text) { notices_.push_back({std::move(text), nullptr, ""}); }
  // A notice about a field's present value, dropped if something else sets the field later.
  void notice_about(const void* field, std::string text);

  // These keys, separated by spaces, only steer DeepSpeed's engine. One notice lists all that are present.
  void ignore(Section& section, std::string_view keys);

  // Config::validate, adding the origin of the offending value.
  void validate();

  // Throws for an unfilled "auto" or a setting out of range.
  ResolvedConfig finish();

 private:
  struct Notice {
    std::string text;
    const void* field;
    std::string origin;
  };

  std::string origin_of(const void* field) const;

  Config config_;
  std::map<const void*, std::string> origins_;
  std::map<std::string, std::string, std::less<>> part_origins_;
  std::vector<Notice> notices_;
  std::vector<std::string> ignored_;
  std::vector<std::string> unfilled_;
};

// Refuses a switch or section that is on, because the numbers would differ without it.
void refuse_if_on(const ConfigEntry& entry, std::string_view instead = "remove it to go on");

// The items of a "betas".
std::vector<ConfigEntry> two_betas(const ConfigEntry& entry);
// Refuses the per_head_muon of an optimizer section that has been read, unless a group splits matrices.
void check_per_head(Reading& reading, const ConfigEntry& optimizer, bool has_split);

// The parts of a document, in the order in which they are read. Later ones win.
void read_recipe(Reading& reading, const ConfigEntry& entry, const std::vector<Recipe>& own);
void read_zero(Reading& reading, const ConfigEntry& entry);
void read_precision(Reading& reading, Section& root, bool has_recipe);
void read_optimizer(Reading& reading, const ConfigEntry& entry);
void read_scheduler(Reading& reading, const ConfigEntry& entry);
void note_muon_differences(Reading& reading);
void read_batch_sizes(Reading& reading, Section& root, int data_parallel_size);
void read_engine_keys(Reading& reading, Section& root);
void read_own_section(Reading& reading, Section& section);
void read_groups(Reading& reading, const ConfigEntry& entry);

// All of them, leaving finish() to the caller.
void read_document(Reading& reading, const Value& document, const ConfigOptions& options);

}  // namespace fp8opt::detail
