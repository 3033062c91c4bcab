#include "comm/host_collectives.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/errors.h"
#include "base/text.h"

namespace fp8opt::detail {
namespace {

template <class Kind>
class Shared final : public Kind, public KnownToAll {
 public:
  explicit Shared(const Kind& error) : Kind(error) {}
};

struct ErrorKind {
  bool (*matches)(const std::exception*);
  std::exception_ptr (*make)(const std::string&);
};

template <class Caught, class Thrown = Caught>
constexpr ErrorKind kind_of() {
  return {[](const std::exception* error) { return dynamic_cast<const Caught*>(error) != nullptr; },
          [](const std::string& message) { return std::make_exception_ptr(Shared(Thrown(message))); }};
}

constexpr std::array kErrorKinds = {
    kind_of<ArgumentError>(),   kind_of<ConfigError>(),        kind_of<LossScaleError>(),
    kind_of<CheckpointError>(), kind_of<ReplacedError>(),      kind_of<IoError>(),
    kind_of<DeviceError>(),     kind_of<CommunicationError>(), kind_of<std::exception, Error>()};

// A byte for the kind, then the message.
std::string encode(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    const auto kind =
        std::ranges::find_if(kErrorKinds, [&](const ErrorKind& each) { return each.matches(&error); });
    return static_cast<char>(kind - kErrorKinds.begin()) + std::string(error.what());
  }
}

std::exception_ptr first_of(const std::vector<std::string>& failures) {
  const auto first = std::ranges::find_if(failures, [](const std::string& text) { return !text.empty(); });
  const bool unanimous = std::ranges::count(failures, *first) == std::ssize(failures);
  const std::string prefix = unanimous ? "" : fmt::format("rank {}: ", first - failures.begin());
  return kErrorKinds.at(first->front()).make(prefix + first->substr(1));
}

// What the ranks add up to learn whether any has failed.
enum Vote : std::uint8_t { kFailed, kStarved, kStarvedRank, kVotes };

bool is_starvation(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  }
}

DeviceError starvation_of(const std::array<std::uint64_t, kVotes>& votes) {
  try {
    const std::string who = votes[kStarved] == 1 ? fmt::format("rank {}", votes[kStarvedRank])
                                                 : fmt::format("{} ranks", votes[kStarved]);
    return DeviceError(fmt::format("{}: {}", who, kOutOfMemory.what()));
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

// The other ranks are inside the same collective, so there is no way to tell them of a failure in it.
template <class Call>
void communicate(const Call& call) {
  try {
    naming_out_of_memory(call);
  } catch (const CommunicationError& error) {
    throw Shared(error);
  } catch (const DeviceError& error) {
    throw Shared(error);
  }
}

std::vector<std::uint64_t> one_hot(int size, int index, std::uint64_t value) {
  std::vector<std::uint64_t> values(size);
  values[index] = value;
  return values;
}

std::uint64_t total_before(const std::vector<std::uint64_t>& lengths, int rank) {
  return std::accumulate(lengths.begin(), lengths.begin() + rank, std::uint64_t{0});
}

std::vector<std::string> split(const char* bytes, const std::vector<std::uint64_t>& lengths) {
  std::vector<std::string> parts;
  for (const std::uint64_t length : lengths) {
    parts.emplace_back(bytes, bytes + length);
    bytes += length;
  }
  return parts;
}

}  // namespace

HostCollectives::HostCollectives(std::shared_ptr<Communicator> communicator, std::shared_ptr<Device> device,
                                 void* stream)
    : communicator_(std::move(communicator)), device_(std::move(device)), stream_(stream) {
  if (size() == 1 || !on_device()) return;
  const auto buffer = std::make_shared<Buffer<std::uint64_t>>(device_, kVotes, "a message to other ranks");
  staged_votes_ = {buffer, buffer->data()};
}

void HostCollectives::sum_in_place(std::uint64_t* values, std::size_t count, std::uint64_t* staged) const {
  communicate([&] {
    if (on_device()) device_->upload(staged, values, count * sizeof *values);
    communicator_->sum(on_device() ? staged : values, count, stream_);
    if (on_device()) device_->download(values, staged, count * sizeof *values);
    communicator_->check();
  });
}

std::vector<std::uint64_t> HostCollectives::sum(std::vector<std::uint64_t> values) const {
  if (size() == 1 || values.empty()) return values;
  const Buffer<std::uint64_t> staged(device_, on_device() ? values.size() : 0, "a message to other ranks");
  agree();
  sum_in_place(values.data(), values.size(), staged.data());
  return values;
}

void HostCollectives::barrier() const { sum({0}); }

// Each rank fills its own part of an array of zeros, so that their sum is the concatenation.
std::vector<std::string> HostCollectives::all_gather(std::string_view bytes) const {
  const std::vector<std::uint64_t> lengths = sum(one_hot(size(), rank(), bytes.size()));
  std::vector<std::uint64_t> words(total_before(lengths, size()) / sizeof(std::uint64_t) + 1);
  std::ranges::copy(bytes, reinterpret_cast<char*>(words.data()) + total_before(lengths, rank()));
  words = sum(std::move(words));
  return split(reinterpret_cast<const char*>(words.data()), lengths);
}

std::vector<std::string> HostCollectives::gather(std::string_view bytes) const {
  if (size() == 1) return {std::string(bytes)};
  const std::vector<std::uint64_t> lengths = sum(one_hot(size(), rank(), bytes.size()));
  const bool is_root = rank() == 0;
  std::vector<char> host(is_root ? total_before(lengths, size()) : bytes.size());
  std::ranges::copy(bytes, host.data());
  const Buffer<char> staged =
      on_device() ? Buffer<char>(device_, host, "a message to a rank") : Buffer<char>();

  char* next = on_device() ? staged.data() : host.data();
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  if (!is_root && !bytes.empty()) sends.push_back({0, next, bytes.size()});
  for (int peer = 0; is_root && peer < size(); ++peer) {
    if (peer != 0 && lengths[peer] != 0) receives.push_back({peer, next, lengths[peer]});
    next += lengths[peer];
  }
  agree();
  communicate([&] {
    communicator_->exchange(sends, receives, stream_);
    if (staged.size() != 0) device_->download(host.data(), staged.data(), host.size());
    communicator_->check();
  });
  return is_root ? split(host.data(), lengths) : std::vector<std::string>();
}

void HostCollectives::gather_in_turn(std::string_view bytes,
                                     const std::function<void(std::string)>& receive) const {
  constexpr std::uint64_t kTurnBytes = std::uint64_t{16} << 20;
  const std::vector<std::uint64_t> lengths = sum(one_hot(size(), rank(), bytes.size()));
  for (int first = 1, end = 1; first < size(); first = end) {
    for (std::uint64_t total = 0; end < size() && total < kTurnBytes; ++end) total += lengths[end];
    std::vector<std::string> parts = gather(rank() >= first && rank() < end ? bytes : std::string_view());
    for (int peer = first; rank() == 0 && peer < end; ++peer) receive(std::move(parts[peer]));
  }
}

std::string HostCollectives::broadcast(std::string_view bytes) const {
  return std::move(all_gather(rank() == 0 ? bytes : std::string_view())[0]);
}

void HostCollectives::agree(const std::exception_ptr& failure) const {
  std::array<std::uint64_t, kVotes> votes{failure ? 1U : 0U};
  if (failure && is_starvation(failure)) votes = {1, 1, static_cast<std::uint64_t>(rank())};
  sum_in_place(votes.data(), votes.size(), staged_votes_.get());
  if (votes[kFailed] == 0) return;
  if (votes[kStarved] != 0) throw Shared(starvation_of(votes));

  // Running out of memory is all that can go wrong here, and that needs no message.
  std::exception_ptr agreed;
  together([&] {
    try {
      agreed = first_of(all_gather(failure ? encode(failure) : ""));
    } catch (const KnownToAll&) {
      throw;
    } catch (const DeviceError&) {
      throw std::bad_alloc();
    }
  });
  std::rethrow_exception(agreed);
}

}  // namespace fp8opt::detail
