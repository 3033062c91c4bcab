// Averages gradients over the data-parallel ranks while the backward pass makes them.
//
// Each micro-batch is a round, in which every group's line travels once, with zeros for what this rank lacks.
// Lines leave in one agreed order, as soon as they and all before them are full. So the order of arrival
// decides only when they leave, and the arithmetic is GradientReducer's.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "comm/host_collectives.h"
#include "comm/reduce/bucket_post.h"

namespace fp8opt::detail {

struct StreamedTensor {
  std::uint32_t id;
  std::size_t names;  // each may bring a gradient of its own
  bool is_dense;      // it comes in every round, if only as an empty gradient
};

struct StreamingSetup {
  Link link;
  const HostCollectives& data_parallel;
  const std::vector<ShardGroup>& groups;
  std::vector<StreamedTensor> tensors;  // by parameter
  std::size_t tensor_count;             // in the whole model
  bool sharded;
  GradientNotes notes;
};

class StreamingReducer {
 public:
  // It does not communicate.
  StreamingReducer(const StreamingSetup& setup, std::unique_ptr<Courier> courier, const HeldSums& sums);

  std::int64_t bytes() const { return post_.bytes(); }

  // Copies the gradient, which has its shape even if it is empty. All ranks will have at least `sure_rounds`.
  void give(int parameter, std::size_t name, const TensorRef& gradient, std::int64_t sure_rounds);

  // Does what needs no waiting.
  void move_on() { post_.move_on(); }

  // A parameter that has a gradient in a later round than these, or -1.
  int first_beyond(std::int64_t rounds) const;

  // Sends what is left of so many rounds, drops any later ones, and starts counting again. All ranks need the
  // same number. At the first whole step at which it can wait, they agree to send the lines in the order that
  // they filled.
  void finish(std::int64_t rounds, bool is_whole_step);

 private:
  struct Member : StreamedTensor {
    std::size_t line = 0;
    std::size_t place = 0;
    std::vector<std::int64_t> next_rounds;  // by name
    std::uint64_t arrival = 0;              // among the first round's, from 1; 0 if it never came
  };

  // A line in one round.
  struct Load {
    std::vector<BucketPost::Crate> crates;
    std::vector<std::size_t> names_given;  // by place
    std::size_t lacking = 0;               // members that have not been given under all their names
  };

  struct Round {
    std::vector<Load> loads;
    std::size_t sent = 0;  // of order_
    std::size_t lacking_dense = 0;
  };

  Round& open_round(std::int64_t round);
  void put(Load& load, const Member& member, const TensorRef& gradient);
  void send_full_loads();
  void close_first_round();
  void sort_lines(const std::vector<double>& arrival_by_id);
  void learn_order();

  Link link_;
  const HostCollectives& data_parallel_;
  std::size_t tensor_count_;
  GradientNotes notes_;
  const HeldSums& sums_;
  std::vector<WireLine> lines_;
  BucketPost post_;
  std::vector<Member> members_;  // by parameter
  std::size_t dense_count_ = 0;
  std::vector<std::size_t> order_;
  bool has_learnt_order_ = false;

  std::deque<Round> open_;
  std::int64_t closed_ = 0;
  std::uint64_t arrivals_ = 0;
};

}  // namespace fp8opt::detail
