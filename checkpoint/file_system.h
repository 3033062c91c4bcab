// Every file operation of a checkpoint, behind one seam so that tests can fail it or lose unsynced data.
// Failures are IoErrors that name the path and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace fp8opt::detail {

class InputFile {
 public:
  virtual ~InputFile() = default;

  virtual std::int64_t size() const = 0;
  // Reads all of the bytes. Threads may call it together.
  virtual void read(std::int64_t offset, void* data, std::size_t bytes) const = 0;

  std::string read_string(std::int64_t offset, std::size_t bytes) const {
    std::string text(bytes, '\0');
    read(offset, text.data(), bytes);
    return text;
  }
};

// Written once, front to back, which is all that a mount of an object store allows.
class OutputFile {
 public:
  virtual ~OutputFile() = default;

  // Announces the final size, before the first write.
  virtual void reserve(std::int64_t /*bytes*/) {}
  // Returns how many bytes it appended, at least one.
  virtual std::size_t write_some(const void* data, std::size_t bytes) = 0;
  // Makes the contents durable, though not the name, and closes the file. Nothing counts as written before.
  virtual void finish() = 0;

  void write(const void* data, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes;) {
      done += write_some(static_cast<const char*>(data) + done, bytes - done);
    }
  }
};

// Held until it is destroyed or its process dies. A forked child has no share in it.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

enum class PathKind : std::uint8_t { none, file, directory, linked_directory };

class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // A path that keeps its meaning when the working directory or a link changes.
  virtual std::string resolve(const std::string& path) { return path; }
  virtual PathKind kind(const std::string& path) = 0;
  virtual std::vector<std::string> list(const std::string& directory) = 0;

  virtual std::unique_ptr<InputFile> open(const std::string& path) = 0;
  // Fails if the path exists.
  virtual std::unique_ptr<OutputFile> create(const std::string& path) = 0;
  // Creates the file if need be. Returns null if someone else holds it.
  virtual std::unique_ptr<FileLock> lock(const std::string& path) = 0;

  virtual void make_directory(const std::string& path) = 0;
  // Returns false, with nothing changed, on a file system that cannot rename.
  [[nodiscard]] virtual bool rename(const std::string& from, const std::string& to) = 0;
  // A file or a directory, if it is there. A directory that is not empty stays.
  virtual void remove(const std::string& path) = 0;
  // Makes the directory's names durable.
  virtual void sync_directory(const std::string& path) = 0;

  bool exists(const std::string& path) { return kind(path) != PathKind::none; }
  bool is_directory(const std::string& path) { return kind(path) >= PathKind::directory; }

  // For a file that another machine has just made. NFS remembers for up to a minute that a name was absent,
  // unless its directory is listed.
  bool has_appeared(const std::string& path);

  // Creates, writes and finishes it.
  void write_file(const std::string& path, std::string_view bytes = {});
};

// It warns once of each thing that the mount lacks.
std::shared_ptr<FileSystem> make_posix_file_system();

std::string join_path(const std::string& directory, std::string_view name);
std::string parent_of(std::string path);

}  // namespace fp8opt::detail
