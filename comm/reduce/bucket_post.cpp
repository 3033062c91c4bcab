#include "comm/reduce/bucket_post.h"

#include <algorithm>

#include "comm/deadline.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kCrates = "the buckets of held gradients";

// With more under way, the backward pass waits for the transport, so that memory stays bounded.
constexpr std::int64_t kLinesUnderWay = 4;

// The peer may itself be waiting for this rank, in a collective of the loop's.
constexpr Seconds kPatienceForACrate{1};

}  // namespace

BucketPost::BucketPost(Link link, std::unique_ptr<Courier> courier, const std::vector<WireLine>& lines,
                       bool sharded, const HeldSums& sums)
    : link_(std::move(link)), courier_(std::move(courier)), sharded_(sharded), sums_(sums) {
  std::int64_t longest_part = 0;
  for (const WireLine& line : lines) {
    crate_bytes_ = std::max(crate_bytes_, line.bucket_bytes());
    longest_part = std::max(longest_part, line.part_length());
  }
  received_ = Buffer<std::uint8_t>(link_.device, crate_bytes_, kCrates);
  own_mean_ = Buffer<float>(link_.device, sharded_ ? longest_part : 0, kCrates);
}

BucketPost::~BucketPost() {
  if (leg_ == Leg::none || !link_.device->is_host()) return;
  crates_[waiting_.front().crate].leak();
  received_.leak();
}

std::int64_t BucketPost::bytes() const {
  return (std::ssize(crates_) + 1) * crate_bytes_ + code_bytes(DType::f32, std::ssize(own_mean_));
}

bool BucketPost::is_overdue(const std::deque<Parcel>& parcels) const {
  return !parcels.empty() && parcels.front().departure + kLinesUnderWay <= departures_;
}

void BucketPost::take_back_oldest() {
  courier_->hand_back(delivered_.front().crate);
  free_.push_back(delivered_.front().crate);
  delivered_.pop_front();
}

BucketPost::Crate BucketPost::borrow() {
  if (free_.empty() && delivered_.empty() && is_overdue(waiting_)) {
    poll_until(kPatienceForACrate, [&] {
      move_on();
      return !delivered_.empty();
    });
  }
  const bool is_back = link_.device->is_host() ? !delivered_.empty() : is_overdue(delivered_);
  if (free_.empty() && is_back) take_back_oldest();
  if (free_.empty()) {
    crates_.emplace_back(link_.device, crate_bytes_, kCrates);
    return crates_.size() - 1;
  }
  const Crate crate = free_.back();
  free_.pop_back();
  return crate;
}

void BucketPost::send(const WireLine& line, const std::vector<Crate>& crates) {
  for (std::int64_t index = 0; index < line.bucket_count(); ++index) {
    waiting_.push_back({&line, index, crates[index], departures_});
  }
  ++departures_;
  courier_->follow_loop();
  move_on();
}

void BucketPost::finish() {
  deliver(true);
  while (!delivered_.empty()) take_back_oldest();
}

void BucketPost::deliver(bool wait) {
  while (!waiting_.empty()) {
    const Parcel& parcel = waiting_.front();
    const WireLine& line = *parcel.line;
    const int self = line.peers().self;
    const PeerSlots sent = line.slots_in(memory_of(parcel.crate));
    const PeerSlots received = line.slots_in(received_.data());
    if (leg_ == Leg::none) {
      line.list_scatter(parcel.index, sent, received, transfers_);
      leg_ = Leg::scatter;
      courier_->start(transfers_);
    }
    if (!courier_->finish(wait)) return;

    if (leg_ == Leg::scatter) {
      const auto divisor = static_cast<float>(link_.communicator->size());
      courier_->jobs().run(
          AverageJob{line.bucket(parcel.index), line.wire(), sent, received, divisor, mean_of(parcel, self)});
      if (!sharded_) {
        line.list_gather(parcel.index, sent, transfers_);
        leg_ = Leg::gather;
        courier_->start(transfers_);
        continue;
      }
    }
    for (int peer = 0; peer < line.peers().size(); ++peer) {
      if (peer == self || !sharded_) add_to_sums(parcel, peer);
    }
    courier_->mark(parcel.crate);
    delivered_.push_back(parcel);
    waiting_.pop_front();
    leg_ = Leg::none;
  }
}

// Means that travel on take the place of what was sent.
TensorRef BucketPost::mean_of(const Parcel& parcel, int peer) const {
  const WireLine& line = *parcel.line;
  const Range part = line.part_of(parcel.index, peer);
  return sharded_ ? wire_ref(DType::f32, reinterpret_cast<std::uint8_t*>(own_mean_.data()), part)
                  : wire_ref(line.wire(), line.slots_in(memory_of(parcel.crate))[peer], part);
}

void BucketPost::add_to_sums(const Parcel& parcel, int peer) {
  const ShardGroup& group = parcel.line->group();
  const Range part = parcel.line->part_of(parcel.index, peer);
  const Range members = group.map.tensors_of(peer);
  for (std::int64_t member = members.begin; member < members.end; ++member) {
    const int parameter = group.parameters[member];
    const TensorRef& sum = sums_.sum(parameter);
    const std::int64_t start = group.map.starts()[member];
    const Range piece = overlap({part.begin - start, part.end - start}, sum.all());
    if (piece.empty()) continue;
    const Range whole = sharded_ ? group.map.share(member, peer) : sum.all();
    const TensorRef mean = tensor_on_line(mean_of(parcel, peer), start, piece, sum);
    courier_->jobs().run(sums_.job(parameter, Addend::mean, mean, piece, whole.size()));
  }
}

}  // namespace fp8opt::detail
