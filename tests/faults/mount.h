// This program's file calls pass through a test, which can make a local directory answer like another mount.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "tests/checkpoint/scratch.h"

namespace fp8opt::test {

struct FileCall {
  std::string_view name;  // open, pread, pwrite, fsync, close, flock, mkdir, rename or remove
  std::string path;       // that of a removed file ends in " (deleted)"
  bool writes = false;    // the file is opened for writing
};

// A scratch directory whose syncs take no time. There is one at a time.
class Mount {
 public:
  Mount();
  Mount(const Mount&) = delete;
  Mount& operator=(const Mount&) = delete;
  ~Mount();

  std::string operator/(const std::string& name) const { return root_ + "/" + name; }
  bool holds(const std::string& path) const { return path.starts_with(root_); }

  // Asked before each call, from any thread that has no Immunity. An errno fails the call, and 0 lets it
  // proceed. A file whose close fails has lost its contents, as after a failed upload.
  std::function<int(const FileCall&)> before;

 private:
  Scratch scratch_;
  std::string root_ = std::filesystem::canonical(scratch_ / "");
};

// Whether this process has the file open.
bool is_open(const std::string& path);

}  // namespace fp8opt::test
