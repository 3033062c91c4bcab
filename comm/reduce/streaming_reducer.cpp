#include "comm/reduce/streaming_reducer.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace fp8opt::detail {
namespace {

std::vector<WireLine> lines_of(const StreamingSetup& setup) {
  std::vector<WireLine> lines;
  lines.reserve(setup.groups.size());
  for (const ShardGroup& group : setup.groups) lines.emplace_back(setup.link.device, group);
  return lines;
}

}  // namespace

StreamingReducer::StreamingReducer(const StreamingSetup& setup, std::unique_ptr<Courier> courier,
                                   const HeldSums& sums)
    : link_(setup.link),
      data_parallel_(setup.data_parallel),
      tensor_count_(setup.tensor_count),
      notes_(setup.notes),
      sums_(sums),
      lines_(lines_of(setup)),
      post_(link_, std::move(courier), lines_, setup.sharded, sums),
      order_(lines_.size()) {
  for (const StreamedTensor& tensor : setup.tensors) members_.push_back({tensor});
  for (std::size_t line = 0; line < lines_.size(); ++line) {
    const std::vector<int>& parameters = lines_[line].group().parameters;
    for (std::size_t place = 0; place < parameters.size(); ++place) {
      Member& member = members_[parameters[place]];
      member.line = line;
      member.place = place;
      member.next_rounds.resize(member.names);
      if (member.is_dense) ++dense_count_;
    }
  }
  sort_lines(std::vector<double>(tensor_count_));
}

// A line's place depends on nothing but its tensors, so ranks with other experts agree on their common lines.
// Where the arrivals do not tell, the backward pass is taken to go against the order of the parameters.
void StreamingReducer::sort_lines(const std::vector<double>& arrival_by_id) {
  std::vector<std::pair<double, std::uint32_t>> keys;
  for (const WireLine& line : lines_) {
    double last = 0;
    for (const int parameter : line.group().parameters)
      last = std::max(last, arrival_by_id[members_[parameter].id]);
    keys.emplace_back(last, ~members_[line.group().parameters.front()].id);
  }
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](std::size_t line) { return keys[line]; });
}

// A tensor that came on no rank goes last, where it holds up no others.
void StreamingReducer::learn_order() {
  std::vector<std::uint64_t> sums(2 * tensor_count_);
  for (const Member& member : members_) {
    sums[member.id] = member.arrival;
    sums[tensor_count_ + member.id] = member.arrival != 0 ? 1 : 0;
  }
  sums = data_parallel_.sum(std::move(sums));
  std::vector<double> means(tensor_count_, std::numeric_limits<double>::infinity());
  for (std::size_t id = 0; id < tensor_count_; ++id) {
    const std::uint64_t ranks = sums[tensor_count_ + id];
    if (ranks != 0) means[id] = static_cast<double>(sums[id]) / static_cast<double>(ranks);
  }
  sort_lines(means);
  has_learnt_order_ = true;
}

StreamingReducer::Round& StreamingReducer::open_round(std::int64_t round) {
  while (closed_ + std::ssize(open_) <= round) {
    Round& added = open_.emplace_back(Round{.lacking_dense = dense_count_});
    for (const WireLine& line : lines_) {
      const std::size_t members = line.group().parameters.size();
      added.loads.push_back({.names_given = std::vector<std::size_t>(members), .lacking = members});
    }
  }
  return open_[round - closed_];
}

void StreamingReducer::give(int parameter, std::size_t name, const TensorRef& gradient,
                            std::int64_t sure_rounds) {
  Member& member = members_[parameter];
  const std::int64_t number = std::max(member.next_rounds[name], closed_);
  // A micro-batch is over, and its idle experts are known, once all dense parameters have had theirs and one
  // of them comes again.
  while (member.is_dense && closed_ < number && open_round(closed_).lacking_dense == 0) close_first_round();

  Round& round = open_round(number);
  Load& load = round.loads[member.line];
  put(load, member, gradient);
  member.next_rounds[name] = number + 1;
  const std::size_t given = ++load.names_given[member.place];
  if (given == 1 && member.is_dense) --round.lacking_dense;
  if (given == member.names) {
    --load.lacking;
    if (number == 0) member.arrival = ++arrivals_;
  }

  while (closed_ < sure_rounds && !open_.empty()) {
    send_full_loads();
    if (open_.front().sent < order_.size()) break;
    close_first_round();
  }
}

void StreamingReducer::put(Load& load, const Member& member, const TensorRef& gradient) {
  const WireLine& line = lines_[member.line];
  while (std::ssize(load.crates) < line.bucket_count()) load.crates.push_back(post_.borrow());
  const bool adds = load.names_given[member.place] != 0;
  if (adds && gradient.empty()) return;

  const std::vector<std::int64_t>& starts = line.group().map.starts();
  const Range on_line{starts[member.place], starts[member.place + 1]};
  for (std::int64_t index = 0; index < line.bucket_count(); ++index) {
    Range peers{line.peers().size(), 0};
    for (int peer = 0; peer < line.peers().size(); ++peer) {
      if (!overlap(line.part_of(index, peer), on_line).empty())
        peers = {std::min<std::int64_t>(peers.begin, peer), peer + 1};
    }
    if (peers.empty()) continue;
    link_.jobs->run(PutJob{line.bucket(index), peers, on_line, member.id, gradient, adds, line.wire(),
                           line.slots_in(post_.memory_of(load.crates[index])), notes_});
  }
}

void StreamingReducer::send_full_loads() {
  Round& round = open_.front();
  for (; round.sent < order_.size() && round.loads[order_[round.sent]].lacking == 0; ++round.sent) {
    post_.send(lines_[order_[round.sent]], round.loads[order_[round.sent]].crates);
  }
}

void StreamingReducer::close_first_round() {
  Round& round = open_round(closed_);
  while (round.sent < order_.size()) {
    const std::size_t line = order_[round.sent];
    Load& load = round.loads[line];
    for (const int parameter : lines_[line].group().parameters) {
      const TensorRef& like = sums_.sum(parameter);
      put(load, members_[parameter], {.rows = like.rows, .cols = like.cols});
      ++load.names_given[members_[parameter].place];
    }
    load.lacking = 0;
    send_full_loads();
  }
  open_.pop_front();
  ++closed_;
}

int StreamingReducer::first_beyond(std::int64_t rounds) const {
  const auto is_beyond = [&](const Member& member) {
    return std::ranges::any_of(member.next_rounds, [&](std::int64_t next) { return next > rounds; });
  };
  const auto found = std::ranges::find_if(members_, is_beyond);
  return found == members_.end() ? -1 : static_cast<int>(found - members_.begin());
}

void StreamingReducer::finish(std::int64_t rounds, bool is_whole_step) {
  while (closed_ < rounds) close_first_round();
  post_.finish();
  for (const Round& dropped : open_) {
    for (const Load& load : dropped.loads) post_.give_back(load.crates);
  }
  open_.clear();
  closed_ = 0;
  if (is_whole_step && !has_learnt_order_ && link_.device->can_wait()) learn_order();
  arrivals_ = 0;
  for (Member& member : members_) {
    std::ranges::fill(member.next_rounds, 0);
    member.arrival = 0;
  }
}

}  // namespace fp8opt::detail
