// Takes full buckets to the peers, one after the other, and adds the means into the held sums.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "comm/reduce/courier.h"
#include "comm/reduce/held_sums.h"

namespace fp8opt::detail {

class BucketPost {
 public:
  // A crate is memory that any bucket fits in, and in which one is filled and sent. This is its number.
  using Crate = std::size_t;

  // As for GradientReducer, unsharded means come back to every peer in the wire's format.
  BucketPost(Link link, std::unique_ptr<Courier> courier, const std::vector<WireLine>& lines, bool sharded,
             const HeldSums& sums);
  BucketPost(const BucketPost&) = delete;
  BucketPost& operator=(const BucketPost&) = delete;
  ~BucketPost();

  std::int64_t bytes() const;

  // It may wait for one that left long ago, and otherwise allocates.
  Crate borrow();
  std::uint8_t* memory_of(Crate crate) const { return crates_[crate].data(); }
  void give_back(const std::vector<Crate>& unsent) {
    free_.insert(free_.end(), unsent.begin(), unsent.end());
  }

  // A crate for each of the line's buckets. Ranks have to send their common lines in the same order.
  void send(const WireLine& line, const std::vector<Crate>& crates);
  // Does what needs no waiting.
  void move_on() { deliver(false); }
  // The loop's next work finds all that was sent in the sums.
  void finish();

 private:
  struct Parcel {
    const WireLine* line;
    std::int64_t index;  // of its bucket
    Crate crate;
    std::int64_t departure;  // the number of lines that left before
  };
  enum class Leg : std::uint8_t { none, scatter, gather };

  bool is_overdue(const std::deque<Parcel>& parcels) const;
  void take_back_oldest();
  void deliver(bool wait);
  TensorRef mean_of(const Parcel& parcel, int peer) const;
  void add_to_sums(const Parcel& parcel, int peer);

  Link link_;
  std::unique_ptr<Courier> courier_;
  bool sharded_;
  const HeldSums& sums_;

  std::int64_t crate_bytes_ = 0;
  std::vector<Buffer<std::uint8_t>> crates_;
  Buffer<std::uint8_t> received_;
  Buffer<float> own_mean_;  // if sharded
  Transfers transfers_;

  std::vector<Crate> free_;
  std::deque<Parcel> waiting_;    // the first is on leg_
  std::deque<Parcel> delivered_;  // as far as the courier tells; their crates are still to be handed back
  Leg leg_ = Leg::none;
  std::int64_t departures_ = 0;
};

}  // namespace fp8opt::detail
