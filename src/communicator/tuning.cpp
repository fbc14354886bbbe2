#include "communicator/tuning.h"

#include <algorithm>
#include <set>

#include "link/message.h"
#include "operators/checks.h"

namespace car {
namespace {

void write(MessageWriter& message, const Tuning& tuning) {
  message.putText(tuning.hardware)
      .put(tuning.maxBytes)
      .put(tuning.ncclWindow)
      .put(tuning.ranges.size());
  for (const Tuning::Range& range : tuning.ranges) {
    message.put(range.upTo).put(range.kernel).put(range.blocks);
  }
}

Tuning read(MessageReader& message) {
  Tuning tuning{.hardware = message.getText()};
  tuning.maxBytes = message.get<std::optional<size_t>>();
  tuning.ncclWindow = message.get<bool>();
  for (auto left = message.get<size_t>(); left > 0; --left) {
    tuning.ranges.push_back(
        {message.get<size_t>(), message.get<Kernel>(), message.get<std::optional<int>>()});
  }
  return tuning;
}

}  // namespace

void checkTuning(const Tuning& tuning) {
  const auto& ranges = tuning.ranges;
  if (std::ranges::adjacent_find(ranges, std::greater_equal(), &Tuning::Range::upTo) !=
      ranges.end()) {
    refuse("tunings must have their ranges in rising order");
  }
  if (std::ranges::any_of(ranges, [](auto& any) { return any.kernel > Kernel::kPushInTurns; })) {
    refuse("tunings has a kernel that is not a value of its enumeration");
  }
  if (std::ranges::any_of(ranges, [](auto& any) { return any.blocks.value_or(1) < 1; })) {
    refuse("tunings must give a kernel at least 1 block");
  }
}

void adoptTuning(Bootstrap& bootstrap, const std::string& own, const std::vector<Tuning>& tunings,
                 Topology& topology) {
  MessageWriter card;
  card.putText(own);
  for (const Tuning& tuning : tunings) {
    write(card, tuning);
  }
  const auto cards = bootstrap.allGather(card.bytes());
  std::vector<MessageReader> readers(cards.begin(), cards.end());
  std::set<std::string> kinds;
  for (MessageReader& reader : readers) {
    kinds.insert(reader.getText());
  }
  topology.hardware = concat(cards.size(), " x ");
  for (const std::string& kind : kinds) {
    topology.hardware += kind == *kinds.begin() ? kind : " and " + kind;
  }
  while (!readers[0].done()) {
    if (Tuning next = read(readers[0]);
        next.hardware.empty() || next.hardware == topology.hardware) {
      topology.tuning = std::move(next);
      return;
    }
  }
}

}  // namespace car
