#include "link/history.h"

#include <algorithm>
#include <atomic>

#include "format/text.h"

namespace car {
namespace {

using Entries = std::vector<CallHistory::Entry>;

uint64_t read(uint64_t& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

void write(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

// Returns the entries, latest first. The oldest is left out, since it may be half overwritten.
Entries entriesOf(CallHistory& history) {
  Entries entries;
  for (auto& [number, call] : history.at) {
    entries.push_back({read(number), {read(call.options), read(call.count), read(call.refusals)}});
  }
  std::ranges::sort(entries, std::greater(), &CallHistory::Entry::number);
  entries.pop_back();
  std::erase_if(entries, [](const CallHistory::Entry& entry) { return entry.number == 0; });
  return entries;
}

std::string describeWithRefusals(const Signature& call) {
  return describe(call) + (call.refusals == 0 ? "" : concat(", after ", call.refusals, " refused"));
}

// Equal calls in a row share a line.
std::string linesOf(const Entries& entries, std::string_view unit) {
  constexpr int kMostLines = 4;
  std::string text;
  auto last = entries.begin();
  for (int line = 0; line < kMostLines && last != entries.end(); ++line) {
    const auto end = std::find_if(last, entries.end(), [&](const CallHistory::Entry& entry) {
      return entry.call != last->call;
    });
    const uint64_t first = std::prev(end)->number;
    const std::string numbers =
        first == last->number ? concat(" ", first) : concat("s ", first, " to ", last->number);
    text.insert(0, concat("\n  ", unit, numbers, ": ", describeWithRefusals(last->call)));
    last = end;
  }
  return text.empty() ? " none" : text;
}

}  // namespace

void record(CallHistory& history, uint64_t number, const Signature& call) {
  CallHistory::Entry& entry = history.at[number % CallHistory::kLength];
  write(entry.call.options, call.options);
  write(entry.call.count, call.count);
  write(entry.call.refusals, call.refusals);
  write(entry.number, number);
}

std::string describeHistories(const std::vector<CallHistory*>& histories, std::string_view unit,
                              uint64_t reporter, uint64_t number) {
  // Ranks with the same history are listed together, so that the odd one stands out.
  struct Party {
    std::string lines;
    std::string ranks;
    bool several;
  };
  std::vector<Party> parties;
  std::string text;
  for (size_t rank = 0; rank < histories.size(); ++rank) {
    if (histories[rank] == nullptr) {
      continue;
    }
    const Entries entries = entriesOf(*histories[rank]);
    const auto failed = std::ranges::find(entries, number, &CallHistory::Entry::number);
    if (rank == reporter && failed != entries.end()) {
      text =
          concat("\nRank ", rank, " had reached ", unit, " ", number, ": ", describe(failed->call));
    }
    const std::string lines = linesOf(entries, unit);
    if (const auto same = std::ranges::find(parties, lines, &Party::lines); same != parties.end()) {
      same->ranks += concat(", ", rank);
      same->several = true;
    } else {
      parties.push_back({lines, concat(rank), false});
    }
  }
  for (const auto& [lines, ranks, several] : parties) {
    text += concat("\nLast calls of rank", several ? "s " : " ", ranks, ":", lines);
  }
  return text;
}

}  // namespace car
