#include "comm/layout/declaration.h"

#include "base/text.h"

namespace fp8opt::detail {
namespace {

template <class PieceType, class Visit>
void for_each_field(PieceType& piece, Visit& visit) {
  visit.array(piece.name);
  visit.value(piece.expert);
  visit.array(piece.shape);
  visit.array(piece.place.whole_shape);
  visit.array(piece.place.offsets);
  visit.value(piece.place.flat_offset);
  visit.array(piece.settings);
  visit.value(piece.values_hash);
  visit.value(piece.grad_dtypes);
  visit.value(piece.has_tensor_scale);
  visit.value(piece.position);
}

struct Encoder {
  template <class T>
  void value(const T& field) {
    bytes.append(reinterpret_cast<const char*>(&field), sizeof field);
  }

  template <class Array>
  void array(const Array& field) {
    value(static_cast<std::uint32_t>(field.size()));
    for (const auto& element : field) value(element);
  }

  std::string bytes;
};

struct Decoder {
  template <class T>
  void value(T& field) {
    if (rest.size() < sizeof field) {
      fail<CommunicationError>(
          "another rank's list of parameters is cut short; do all ranks run the same version of fp8opt?");
    }
    rest.copy(reinterpret_cast<char*>(&field), sizeof field);
    rest.remove_prefix(sizeof field);
  }

  template <class Array>
  void array(Array& field) {
    std::uint32_t size = 0;
    for (value(size); size != 0; --size) {
      field.push_back({});
      value(field.back());
    }
  }

  std::string_view rest;
};

}  // namespace

std::string tensor_text(std::string_view name, std::int64_t expert) {
  return expert < 0 ? quote(name) : fmt::format("{} of expert {}", quote(name), expert);
}

std::string encode_declarations(const std::vector<Declaration>& pieces) {
  Encoder encoder;
  for (const Declaration& piece : pieces) for_each_field(piece, encoder);
  return std::move(encoder.bytes);
}

std::vector<Declaration> decode_declarations(std::string_view bytes) {
  std::vector<Declaration> pieces;
  for (Decoder decoder{bytes}; !decoder.rest.empty();) for_each_field(pieces.emplace_back(), decoder);
  return pieces;
}

}  // namespace fp8opt::detail
