#include "plan/hosts.h"

#include <algorithm>
#include <map>

#include "device/limits.h"

namespace car {

std::optional<Hosts> Hosts::of(std::span<const std::string> ids, int rank) {
  std::map<std::string, size_t> numbers;
  std::vector<std::vector<int>> members;
  for (int each = 0; each < std::ssize(ids); ++each) {
    const size_t number = numbers.try_emplace(ids[each], numbers.size()).first->second;
    members.resize(numbers.size());
    members[number].push_back(each);
  }
  Hosts hosts;
  hosts.host = static_cast<int>(numbers[ids[rank]]);
  hosts.neighbours = members[hosts.host];
  const size_t size = hosts.neighbours.size();
  if (members.size() < 2 || size < 2 || size > kMaxPeers ||
      std::ranges::any_of(members, [&](const auto& ranks) { return ranks.size() != size; })) {
    return std::nullopt;
  }
  hosts.place =
      static_cast<int>(std::ranges::find(hosts.neighbours, rank) - hosts.neighbours.begin());
  for (const std::vector<int>& ranks : members) {
    hosts.counterparts.push_back(ranks[hosts.place]);
  }
  return hosts;
}

}  // namespace car
