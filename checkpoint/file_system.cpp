#include "checkpoint/file_system.h"

namespace fp8opt::detail {

bool FileSystem::has_appeared(const std::string& path) {
  if (exists(path)) return true;
  const std::string parent = parent_of(path);
  if (parent == path || !has_appeared(parent)) return false;
  list(parent);
  return exists(path);
}

void FileSystem::write_file(const std::string& path, std::string_view bytes) {
  const std::unique_ptr<OutputFile> file = create(path);
  file->write(bytes.data(), bytes.size());
  file->finish();
}

std::string join_path(const std::string& directory, std::string_view name) {
  return directory + (directory.ends_with('/') ? "" : "/") + std::string(name);
}

std::string parent_of(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  const std::size_t slash = path.rfind('/');
  if (slash == std::string::npos) return ".";
  return slash == 0 ? "/" : path.substr(0, slash);
}

}  // namespace fp8opt::detail
