// The manifest's text. Each record lists its fields once, for the encoder and the decoder alike.
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "checkpoint/checksum.h"
#include "checkpoint/json_text.h"
#include "checkpoint/manifest.h"
#include "fp8opt/version.h"
#include "tensor/enum_names.h"
#include "tensor/text.h"

namespace fp8opt::detail {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kSignature = "\"fp8opt-checkpoint\"";
constexpr std::string_view kVersionKey = "\"version\":";
constexpr std::string_view kSealKey = "\"checksum\":";
constexpr std::size_t kPreambleBytes = 128;

constexpr EnumNames<SlotKind, 3> kSlotKinds{{"momentum", "variance", "exact"}};
constexpr EnumNames<SkipReason, 4> kSkipReasons{{"none", "overflow", "norm_too_large", "vetoed"}};

std::string_view name_of(SlotKind kind) { return kSlotKinds.name(kind); }
using detail::name_of;

std::optional<DType> named(std::string_view name, DType /*tag*/) { return dtype_named(name); }
std::optional<Scaling> named(std::string_view name, Scaling /*tag*/) { return scaling_named(name); }
std::optional<SlotKind> named(std::string_view name, SlotKind /*tag*/) { return kSlotKinds.find(name); }
std::optional<SkipReason> named(std::string_view name, SkipReason /*tag*/) { return kSkipReasons.find(name); }

// A string that holds a JSON object, which stands in the manifest as that object.
struct Embedded {
  std::string& text;
};

// `field(key, value)` is required. With a third argument, the field is left out when it has that value.
void fields(auto& field, Blob& blob) {
  field("file", blob.file);
  field("key", blob.key);
  field("bytes", blob.bytes);
  field("checksum", blob.checksum);
}

void fields(auto& field, StoredArray& array) {
  field("dtype", array.dtype);
  field("scaling", array.scaling, Scaling::tensor_pow2);
  field("scale_inv", array.scale_inv);
  field("codes", array.codes);
  field("scales", array.scales);
}

void fields(auto& field, Piece& piece) {
  field("shape", piece.shape);
  field("whole_shape", piece.place.whole_shape, {});
  field("offsets", piece.place.offsets, {});
  field("flat_offset", piece.place.flat_offset, {});
  field("begin", piece.range.begin);
  field("end", piece.range.end);
  field("arrays", piece.arrays);
}

void fields(auto& field, TensorRecord& tensor) {
  field("name", tensor.name);
  field("expert", tensor.expert, std::int64_t{-1});
  field("aliases", tensor.aliases, {});
  field("shape", tensor.shape);
  field("group", tensor.group, {});
  field("frozen", tensor.frozen, false);
  field("drifted", tensor.drifted, false);
  field("updates", tensor.counts.updates);
  field("overflows", tensor.counts.overflows);
  field("weight_dtype", tensor.weight_dtype);
  field("weight_scaling", tensor.weight_scaling, Scaling::tensor_pow2);
  field("weight_scale", tensor.weight_scale);
  field("next_weight_scale", tensor.next_weight_scale, 1.0F);
  field("feedback_lr", tensor.feedback_lr, 0.0F);
  field("amax_history", tensor.amax_history);
  field("pieces", tensor.pieces);
}

void fields(auto& field, SlotRecord& slot) {
  field("name", slot.name);
  field("kind", slot.kind);
}

void fields(auto& field, GroupRecord& group) {
  field("name", group.name);
  field("lr", group.hyperparameters.lr);
  field("weight_decay", group.hyperparameters.weight_decay);
  field("beta1", group.hyperparameters.beta1);
  field("beta2", group.hyperparameters.beta2);
  field("eps", group.hyperparameters.eps);
}

void fields(auto& field, ScalerRecord& scaler) {
  field("scale", scaler.scale);
  field("override", scaler.override_scale);
  field("clean_steps", scaler.clean_steps);
  field("overflows_left", scaler.overflows_left);
}

void fields(auto& field, DataFile& file) {
  field("name", file.name);
  field("bytes", file.bytes);
}

void fields(auto& field, RankRecord& rank) {
  field("rank_data", rank.rank_data);
  field("optimizer_data", rank.optimizer_data);
}

void fields(auto& field, StepReport& report) {
  field("step", report.step);
  field("grad_norm", report.grad_norm);
  field("dense_norm", report.dense_norm, report.grad_norm);
  field("expert_norm", report.expert_norm, 0.0);
  field("clip_factor", report.clip_factor, 1.0);
  field("loss_scale", report.loss_scale);
  field("lr", report.lr);
  field("skip_reason", report.skip_reason, SkipReason::none);
  field("overflow_parameter", report.overflow_parameter, {});
  field("overflow_rank", report.overflow_rank, -1);
}

void fields(auto& field, Manifest& manifest) {
  Embedded config{manifest.config};
  field("applied_steps", manifest.counts.applied);
  field("skipped_steps", manifest.counts.skipped);
  field("optimizer", manifest.optimizer);
  field("optimizer_state", manifest.optimizer_state);
  field("finite", manifest.finite, true);
  field("slots", manifest.slots);
  field("config", config);
  field("groups", manifest.groups);

  field("scaler", manifest.scaler);
  field("user_data", manifest.user_data);
  field("ranks", manifest.ranks);
  field("files", manifest.files);
  field("tensors", manifest.tensors);
  field("history", manifest.history);
}

template <class T>
constexpr bool kIsVector = false;
template <class T>
constexpr bool kIsVector<std::vector<T>> = true;

// Writes one object. At the top level, each field and each element of a list has its own line.
class Encoder {
 public:
  Encoder(std::string& text, bool top_level) : text_(text), top_level_(top_level), first_(!top_level) {}

  template <class T>
  void operator()(const char* key, T& value) {
    if (!std::exchange(first_, false)) text_ += top_level_ ? ",\n" : ", ";
    text_ += fmt::format("\"{}\": ", key);
    put(value);
  }
  template <class T>
  void operator()(const char* key, std::optional<T>& value) {
    if (value) (*this)(key, *value);
  }
  template <class T>
  void operator()(const char* key, T& value, const std::type_identity_t<T>& usual) {
    if (value != usual) (*this)(key, value);
  }

 private:
  void put(std::uint64_t& checksum) { text_ += fmt::format("\"{:016x}\"", checksum); }
  void put(Embedded& object) { text_ += parse_json(object.text, "the configuration").dump(-1, ' ', true); }

  void put(std::string& string) {
    const std::optional<std::string> quoted = json_string(string);
    text_ += quoted ? *quoted : Json(std::vector<std::uint8_t>(string.begin(), string.end())).dump();
  }

  template <class T>
  void put(T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      const std::string number = std::isnan(value) ? "nan" : fmt::format("{}", static_cast<double>(value));
      text_ += std::isfinite(value) ? number : '"' + number + '"';
    } else if constexpr (std::is_integral_v<T>) {
      text_ += fmt::format("{}", value);
    } else if constexpr (std::is_enum_v<T>) {
      text_ += fmt::format("\"{}\"", name_of(value));
    } else if constexpr (kIsVector<T>) {
      text_ += '[';
      for (auto& element : value) {
        if (&element != value.data()) text_ += top_level_ ? "," : ", ";
        if (top_level_) text_ += "\n  ";
        put(element);
      }
      text_ += ']';
    } else {
      text_ += '{';
      Encoder members(text_, false);
      fields(members, value);
      text_ += '}';
    }
  }

  std::string& text_;
  bool top_level_;
  bool first_;
};

// Reads one object, and ignores the keys that it does not know.
class Decoder {
 public:
  Decoder(const Json& object, const char* name) : object_(object), name_(name) {}

  template <class T>
  void operator()(const char* key, T& value) {
    key_ = key;
    const auto found = object_.find(key);
    expect(found != object_.end(), "present");
    get(*found, value);
  }
  template <class T>
  void operator()(const char* key, std::optional<T>& value) {
    if (object_.contains(key)) (*this)(key, value.emplace());
  }
  template <class T>
  void operator()(const char* key, T& value, const std::type_identity_t<T>& usual) {
    value = usual;
    if (object_.contains(key)) (*this)(key, value);
  }

 private:
  void expect(bool holds, const char* expectation) const {
    if (!holds) fail("'{}' in {} must be {}", key_, name_, expectation);
  }

  const std::string& string_of(const Json& json, const char* expectation) const {
    expect(json.is_string(), expectation);
    return json.get_ref<const std::string&>();
  }

  double number_of(const Json& json) const {
    if (json.is_number()) return json.get<double>();
    const std::string& word = string_of(json, "a number");
    if (word == "nan") return std::numeric_limits<double>::quiet_NaN();
    expect(word == "inf" || word == "-inf", "a number");
    return word == "inf" ? HUGE_VAL : -HUGE_VAL;
  }

  void get(const Json& json, bool& flag) {
    expect(json.is_boolean(), "true or false");
    flag = json.get<bool>();
  }

  void get(const Json& json, std::uint64_t& checksum) {
    const std::string& digits = string_of(json, "a string");
    const char* end = digits.data() + digits.size();
    expect(digits.size() == 16 && std::from_chars(digits.data(), end, checksum, 16).ptr == end,
           "16 hex digits");
  }

  void get(const Json& json, Embedded& object) {
    expect(json.is_object(), "an object");
    object.text = json.dump();
  }

  void get(const Json& json, std::string& string) {
    std::vector<std::uint8_t> bytes;
    if (json.is_array()) get(json, bytes);
    string = json.is_array() ? std::string(bytes.begin(), bytes.end()) : string_of(json, "a string");
  }

  template <class T>
  void get(const Json& json, T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      value = static_cast<T>(number_of(json));
    } else if constexpr (std::is_integral_v<T>) {
      const std::optional<std::int64_t> integer = json_integer(json);
      expect(integer && std::in_range<T>(*integer), "an integer in range");
      value = static_cast<T>(*integer);
    } else if constexpr (std::is_enum_v<T>) {
      const std::string& name = string_of(json, "a string");
      const std::optional<T> found = named(name, T{});
      if (!found) fail("'{}' in {} is {}, which this version does not know", key_, name_, quote(name));
      value = *found;
    } else if constexpr (kIsVector<T>) {
      expect(json.is_array(), "an array");
      for (const Json& element : json) get(element, value.emplace_back());
    } else {
      expect(json.is_object(), "made of objects");
      Decoder members(json, key_);
      fields(members, value);
    }
  }

  const Json& object_;
  const char* name_;
  const char* key_ = "";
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
void check_version(std::string_view text, std::string_view what) {
  const std::int64_t version = version_of(text);
  if (version < 1) fail<CheckpointError>("{} is truncated or corrupt: it has no version", what);
  if (version > kManifestVersion) {
    fail<CheckpointError>("{} has format version {}, from a newer fp8opt; this one reads up to version {}",
                          what, version, kManifestVersion);
  }
}

void check_seal(std::string_view text, std::string_view what) {
  const std::string_view seal = text.substr(text.size() - std::min(seal_of("").size(), text.size()));
  if (!seal.starts_with(kSealKey)) {
    fail<CheckpointError>("{} is truncated or was reformatted: it does not end with its checksum", what);
  }
  if (!is_sealed(text)) fail<CheckpointError>("{} is corrupt or was edited: its checksum is wrong", what);
}

}  // namespace

std::string_view name_of(SkipReason reason) { return kSkipReasons.name(reason); }

std::string manifest_text(const Manifest& manifest) {
  std::string text = fmt::format("{{\n\"format\": {},\n{} {}", kSignature, kVersionKey, kManifestVersion);
  text += fmt::format(",\n\"written_by\": \"{}.{}.{}\"", FP8OPT_VERSION_MAJOR, FP8OPT_VERSION_MINOR,
                      FP8OPT_VERSION_PATCH);
  Encoder encoder(text, true);
  fields(encoder, const_cast<Manifest&>(manifest));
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
  check_version(text, what);
  check_seal(text, what);
  const Json document = parse_json(text, what);
  Manifest manifest;
  try {
    Decoder decoder(document, "the top level");
    fields(decoder, manifest);
  } catch (const ArgumentError& error) {
    fail<CheckpointError>("{} is malformed: {}", what, error.what());
  }
  for (StepReport& report : manifest.history) report.skipped = report.skip_reason != SkipReason::none;
  return manifest;
}

}  // namespace fp8opt::detail
