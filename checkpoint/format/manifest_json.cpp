#include "checkpoint/format/manifest_json.h"

#include "checkpoint/format/checksum.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/format/json_fields.h"
#include "checkpoint/format/version1.h"
#include "fp8opt/version.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kSignature = "\"fp8opt-checkpoint\"";
constexpr std::string_view kVersionKey = "\"version\":";
constexpr std::string_view kSealKey = "\"checksum\":";
constexpr std::size_t kPreambleBytes = 128;

struct ManifestSchema : CommonSchema {
  using CommonSchema::fields;

  static void fields(auto& field, GroupRecord& group) {
    field("name", group.name);
    field("optimizer", group.optimizer);
    field("custom", group.custom, false);
    field("slots", group.slots);
    field("averaged", group.averaged, false);
    rate_fields(field, group.hyperparameters);
  }

  static void fields(auto& field, SpikeGuardRecord& guard) {
    field("mean_norm", guard.mean_norm);
    field("steps", guard.steps);
    field("skipped_in_a_row", guard.skipped_in_a_row);
  }

  static void fields(auto& field, IndexFile& index) {
    field("name", index.name);
    field("bytes", index.bytes);
    field("checksum", index.checksum);
  }

  static void fields(auto& field, Manifest& manifest) {
    EmbeddedJson config{manifest.config};
    field("applied_steps", manifest.counts.applied);
    field("skipped_steps", manifest.counts.skipped);
    field("optimizer_state", manifest.optimizer_state);
    field("finite", manifest.finite, true);
    field("config", config);
    field("groups", manifest.groups);
    field("scaler", manifest.scaler);
    field("spike_guard", manifest.spike_guard);
    field("index", manifest.index);
  }
};

std::string seal_of(std::string_view body) {
  return fmt::format("{} \"{:016x}\"\n}}\n", kSealKey, checksum_of(body));
}

std::int64_t version_of(std::string_view text) {
  const std::string_view preamble = text.substr(0, kPreambleBytes);
  const std::size_t key = preamble.find(kVersionKey);
  const std::size_t digits =
      key == preamble.npos ? key : preamble.find_first_not_of(' ', key + kVersionKey.size());
  std::int64_t version = 0;
  if (digits != preamble.npos) std::from_chars(preamble.begin() + digits, preamble.end(), version);
  return version;
}

// This comes before parsing, because a later version may change everything between it and the checksum.
std::int64_t checked_version(std::string_view text, std::string_view what) {
  const std::int64_t version = version_of(text);
  if (version < 1) fail<CheckpointError>("{} is truncated or corrupt: it has no version", what);
  if (version > kManifestVersion) {
    fail<CheckpointError>(
        "{} has format version {}, from a newer fp8opt; this one reads up to version {}. Upgrade fp8opt to "
        "read it",
        what, version, kManifestVersion);
  }
  return version;
}

void check_seal(std::string_view text, std::string_view what) {
  const std::string_view seal = text.substr(text.size() - std::min(seal_of("").size(), text.size()));
  if (!seal.starts_with(kSealKey)) {
    fail<CheckpointError>("{} is truncated or was reformatted: it does not end with its checksum", what);
  }
  if (!is_sealed(text)) fail<CheckpointError>("{} is corrupt or was edited: its checksum is wrong", what);
}

}  // namespace

std::string manifest_text(const Manifest& manifest) {
  std::string text = fmt::format("{{\n\"format\": {},\n{} {}", kSignature, kVersionKey, kManifestVersion);
  text += fmt::format(",\n\"written_by\": \"{}.{}.{}\"", FP8OPT_VERSION_MAJOR, FP8OPT_VERSION_MINOR,
                      FP8OPT_VERSION_PATCH);
  JsonWriter<ManifestSchema> writer(text, true);
  ManifestSchema::fields(writer, const_cast<Manifest&>(manifest));
  text += ",\n";
  return text + seal_of(text);
}

bool looks_like_manifest(std::string_view start) {
  return start.substr(0, kPreambleBytes).find(kSignature) != std::string_view::npos;
}

bool claims_newer_version(std::string_view start) {
  return looks_like_manifest(start) && version_of(start) > kManifestVersion;
}

bool is_sealed(std::string_view text) {
  const std::size_t seal_bytes = seal_of("").size();
  return text.size() > seal_bytes && text.ends_with(seal_of(text.substr(0, text.size() - seal_bytes)));
}

Manifest parse_manifest(std::string_view text, std::string_view what) {
  if (!looks_like_manifest(text))
    fail<CheckpointError>("{} is not the manifest of an fp8opt checkpoint", what);
  Manifest manifest{.version = checked_version(text, what)};
  check_seal(text, what);
  const JsonDocument document = parse_json(text, what);
  try {
    if (manifest.version == 1) {
      read_version1(*document, manifest);
    } else {
      JsonReader<ManifestSchema> reader(*document, "the top level");
      ManifestSchema::fields(reader, manifest);
      if (!generation_of(manifest.index.name)) {
        fail("{} is not the name of an index in the checkpoint's own directory", quote(manifest.index.name));
      }
    }
  } catch (const ArgumentError& error) {
    fail<CheckpointError>("{} is malformed: {}", what, error.what());
  }
  return manifest;
}

}  // namespace fp8opt::detail
