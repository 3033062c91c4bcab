#include "checkpoint/io/data_writer.h"

#include "base/text.h"
#include "checkpoint/format/file_names.h"

namespace fp8opt::detail {

std::optional<Blob> blob_for(std::string_view bytes) {
  if (bytes.empty()) return std::nullopt;
  return Blob{.bytes = std::ssize(bytes)};
}

DataWriter::DataWriter(OutputFile& file, Manifest& manifest, int rank)
    : rank_(rank), writer_(file, {{std::string(kDataKey), "U8", {manifest.data_bytes()}}}) {
  manifest.files.at(0).bytes = writer_.file_bytes();
}

void DataWriter::append(const void* data, std::size_t bytes) {
  writer_.append(0, data, bytes);
  checksum_.add(data, bytes);
  offset_ += static_cast<std::int64_t>(bytes);
}

void DataWriter::write(std::optional<Blob>& blob, std::string_view bytes) {
  if (!blob) return;
  *blob = {rank_, offset_, std::ssize(bytes)};
  append(bytes.data(), bytes.size());
  blob->checksum = checksum_.take();
}

void DataWriter::write(Piece& piece, std::size_t role, const HostChunk& chunk) {
  const Cut& cut = *piece.cut;
  if (role == 0 && chunk.range().begin == cut.range.begin) {
    piece.file = rank_;
    piece.offset = offset_;
    piece.scale_inv = chunk.scale_inv.value_or(1);
  }
  append(chunk.codes.data(), chunk.codes.size());
  scales_.insert(scales_.end(), chunk.scales.begin(), chunk.scales.end());
  if (chunk.range().end == cut.range.end && !cut.arrays.at(role).is_split()) finish_array(piece, role);
}

void DataWriter::write_remainders(Piece& piece, const HostChunk& chunk) {
  append(chunk.remainders.data(), chunk.remainders.size());
  if (chunk.range().end == piece.cut->range.end) finish_array(piece, 0);
}

void DataWriter::finish_array(Piece& piece, std::size_t role) {
  append(scales_.data(), scales_.size());
  scales_.clear();
  piece.checksums.at(role) = checksum_.take();
  const Blob blob = piece.blob(role);
  if (offset_ != blob.offset + blob.bytes) fail("array {} of a piece came out of order or size", role);
}

void write_checkpoint(const std::shared_ptr<FileSystem>& files, const Destination& destination,
                      Manifest& manifest, const std::function<void(DataWriter&)>& fill) {
  Transaction transaction(files, destination);
  manifest.files = {{data_file_name(transaction.generation(), 0)}};
  {
    const std::unique_ptr<OutputFile> file =
        files->create(join_path(destination.directory(), manifest.files[0].name));
    DataWriter writer(*file, manifest, 0);
    fill(writer);
    writer.finish();
  }
  transaction.commit(manifest);
}

}  // namespace fp8opt::detail
