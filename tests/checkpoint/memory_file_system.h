// A file system that can fail any call, and that knows what a power loss would leave.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/file_system.h"
#include "fp8opt/error.h"

namespace fp8opt::test {

// Paths are relative, and one thread at a time uses it.
class MemoryFileSystem final : public detail::FileSystem {
 public:
  enum class Outcome : std::uint8_t {
    proceed,
    fail,         // throws, and does nothing
    fail_late,    // throws after it took effect; a write has stored half of its bytes
    short_write,  // a write stores half of its bytes and says so
    skip,         // a sync reports success and does nothing
  };

  // Asked before each call, which it is told by name.
  std::function<Outcome(const std::string& call)> before = [](const std::string&) {
    return Outcome::proceed;
  };

  bool can_rename = true;
  std::int64_t capacity = std::numeric_limits<std::int64_t>::max();

  std::int64_t used_bytes() const {
    std::int64_t total = 0;
    for (const auto& [path, node] : live_) total += std::ssize(node->data);
    return total;
  }

  // What is left if the writer's process dies now.
  std::shared_ptr<MemoryFileSystem> after_kill() const {
    auto survivor = std::make_shared<MemoryFileSystem>();
    for (const auto& [path, node] : live_) {
      survivor->live_[path] = std::make_shared<Node>(Node{node->directory, node->data, node->data});
    }
    survivor->durable_ = survivor->live_;
    survivor->can_rename = can_rename;
    return survivor;
  }

  std::string& contents(const std::string& path) { return node_at(path)->data; }

  // A power loss drops all unsynced data, and keeps any subset of the unsynced changes to directories.
  std::size_t power_loss_count() const { return std::size_t{1} << pending_.size(); }
  std::shared_ptr<MemoryFileSystem> after_power_loss(std::size_t subset) const {
    Names names = durable_;
    for (std::size_t index = 0; index < pending_.size(); ++index) {
      if ((subset >> index & 1) != 0) pending_[index].apply_to(names);
    }
    auto survivor = std::make_shared<MemoryFileSystem>();
    for (const auto& [path, node] : names) {
      if (!survivor->is_directory(parent_of(path))) continue;
      survivor->live_[path] = std::make_shared<Node>(Node{node->directory, node->synced, node->synced});
    }
    survivor->durable_ = survivor->live_;
    return survivor;
  }

  detail::PathKind kind(const std::string& path) override {
    run("kind", [] {});
    if (path != "." && !live_.contains(path)) return detail::PathKind::none;
    return path == "." || live_[path]->directory ? detail::PathKind::directory : detail::PathKind::file;
  }

  std::vector<std::string> list(const std::string& directory) override {
    run("list", [] {});
    std::vector<std::string> names;
    for (const auto& [path, node] : live_) {
      if (parent_of(path) == directory) names.push_back(path.substr(path.rfind('/') + 1));
    }
    return names;
  }

  std::unique_ptr<detail::InputFile> open(const std::string& path) override {
    run("open", [] {});
    return std::make_unique<File>(*this, node_at(path));
  }

  std::unique_ptr<detail::OutputFile> create(const std::string& path) override {
    if (live_.contains(path)) throw IoError(path + " exists");
    run("create", [&] { add(path, false); });
    return std::make_unique<File>(*this, node_at(path));
  }

  std::unique_ptr<detail::FileLock> lock(const std::string& path) override {
    run("lock", [&] { add(path, false); });
    return node_at(path)->locked ? nullptr : std::make_unique<Lock>(node_at(path));
  }

  void make_directory(const std::string& path) override {
    if (before("make_directory") == Outcome::fail) throw IoError("injected: no space left on device");
    add(path, true);
  }

  bool rename(const std::string& from, const std::string& to) override {
    if (can_rename) run("rename", [&] { record({from, to, node_at(from)}); });
    return can_rename;
  }

  void remove(const std::string& path) override {
    const auto is_inside = [&](const auto& entry) { return parent_of(entry.first) == path; };
    run("remove", [&] {
      if (live_.contains(path) && std::ranges::none_of(live_, is_inside)) record({path, "", nullptr});
    });
  }

  void sync_directory(const std::string& path) override {
    run("sync_directory", [&] {
      const auto inside = [&](const Change& change) { return change.directory() == path; };
      for (const Change& change : pending_) {
        if (inside(change)) change.apply_to(durable_);
      }
      std::erase_if(pending_, inside);
    });
  }

 private:
  struct Node {
    bool directory = false;
    std::string data{};
    std::string synced{};
    bool locked = false;
  };
  using Names = std::map<std::string, std::shared_ptr<Node>>;

  struct Change {
    std::string removed;
    std::string added;
    std::shared_ptr<Node> node;

    std::string directory() const { return parent_of(node ? added : removed); }
    void apply_to(Names& names) const {
      names.erase(removed);
      if (node) names[added] = node;
    }
  };

  class File final : public detail::InputFile, public detail::OutputFile {
   public:
    File(MemoryFileSystem& owner, std::shared_ptr<Node> node) : owner_(owner), node_(std::move(node)) {}

    std::int64_t size() const override { return std::ssize(node_->data); }

    void read(std::int64_t offset, void* data, std::size_t bytes) const override {
      if (offset + bytes > node_->data.size()) throw IoError("a read past the end");
      owner_.run("read", [&] { node_->data.copy(static_cast<char*>(data), bytes, offset); });
    }

    std::size_t write_some(const void* data, std::size_t bytes) override {
      const Outcome outcome = owner_.before("write");
      const bool fits = static_cast<std::int64_t>(bytes) <= owner_.capacity - owner_.used_bytes();
      if (outcome == Outcome::fail || !fits) throw IoError("injected: no space left on device");
      if (outcome != Outcome::proceed) bytes = (bytes + 1) / 2;
      node_->data.append(static_cast<const char*>(data), bytes);
      if (outcome == Outcome::fail_late) throw IoError("injected: input/output error");
      return bytes;
    }

    void finish() override {
      owner_.run("sync", [&] { node_->synced = node_->data; });
    }

   private:
    MemoryFileSystem& owner_;
    std::shared_ptr<Node> node_;
  };

  struct Lock final : detail::FileLock {
    explicit Lock(std::shared_ptr<Node> file) : node(std::move(file)) { node->locked = true; }
    ~Lock() override { node->locked = false; }
    std::shared_ptr<Node> node;
  };

  static std::string parent_of(const std::string& path) {
    return path.find('/') == std::string::npos ? "." : path.substr(0, path.rfind('/'));
  }

  void run(const std::string& call, const std::function<void()>& effect) const {
    const Outcome outcome = before(call);
    if (outcome == Outcome::fail) throw IoError("injected: no space left on device");
    if (outcome != Outcome::skip) effect();
    if (outcome == Outcome::fail_late) throw IoError("injected: input/output error");
  }

  std::shared_ptr<Node> node_at(const std::string& path) const {
    if (!live_.contains(path)) throw IoError(path + " does not exist");
    return live_.at(path);
  }

  void add(const std::string& path, bool directory) {
    if (parent_of(path) != ".") node_at(parent_of(path));
    if (!live_.contains(path)) record({"", path, std::make_shared<Node>(Node{directory})});
  }

  void record(const Change& change) {
    change.apply_to(live_);
    pending_.push_back(change);
  }

  Names live_;
  Names durable_;
  std::vector<Change> pending_;
};

}  // namespace fp8opt::test
