#include <cstdlib>
#include <stdexcept>

#include "communicator/engine.h"
#include "format/text.h"
#include "link/message.h"

namespace car {
namespace {

// The version rises with every change to what ranks send each other, in set-up or in calls.
constexpr int kProtocolVersion = 16;

using Settings = std::vector<std::pair<std::string, std::string>>;

const char* textOf(bool value) {
  return value ? "true" : "false";
}

Settings settingsOf(const Options& options, Transport transport, int worldSize) {
  return {{"the library's protocol version", concat(kProtocolVersion)},
          {"world_size", concat(worldSize)},
          {"the device type", concat(name(options.device.type))},
          {"max_bytes", options.maxBytes ? concat(*options.maxBytes) : "the default"},
          {"deterministic", textOf(options.deterministic)},
          {"transport", concat(name(transport))},
          {"max_blocks", options.maxBlocks ? concat(*options.maxBlocks) : "the default"},
          {"nccl_window", options.ncclWindow ? textOf(*options.ncclWindow) : "the default"}};
}

// An unset variable counts as an empty one.
std::string_view environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

Transport transportOf(const Options& options) {
  const std::string_view asked = environment("MYLIB_TRANSPORT");
  if (options.device.type == DeviceType::kCpu || options.transport != Transport::kAuto ||
      asked.empty()) {
    return options.transport;
  }
  for (const Transport transport :
       {Transport::kAuto, Transport::kP2p, Transport::kHost, Transport::kNccl}) {
    if (asked == name(transport)) {
      return transport;
    }
  }
  throw std::invalid_argument(
      concat("MYLIB_TRANSPORT must be 'auto', 'p2p', 'host' or 'nccl', not '", asked, "'"));
}

// Users set these for NCCL where peer access is advertised but broken.
std::string peerAccessVeto() {
  if (environment("NCCL_P2P_DISABLE") == "1") {
    return "NCCL_P2P_DISABLE=1";
  }
  const std::string_view level = environment("NCCL_P2P_LEVEL");
  return level == "LOC" || level == "0" ? concat("NCCL_P2P_LEVEL=", level) : "";
}

}  // namespace

Agreement agree(Bootstrap& bootstrap, const Options& options) {
  const Transport transport = transportOf(options);
  const Settings settings = settingsOf(options, transport, bootstrap.worldSize());
  MessageWriter card;
  for (const auto& [setting, value] : settings) {
    card.putText(value);
  }
  const auto cards = bootstrap.allGather(card.put(Process::self())
                                             .putText(peerAccessVeto())
                                             .putText(hostId())
                                             .put(environment("MYLIB_CHECK") == "1")
                                             .bytes());
  std::vector<MessageReader> readers(cards.begin(), cards.end());
  // Returns the first rank whose next text differs from rank 0's, or 0.
  std::vector<std::string> texts(cards.size());
  const auto dissenter = [&] {
    std::ranges::transform(readers, texts.begin(), &MessageReader::getText);
    const auto other = std::ranges::find_if(texts, [&](auto& text) { return text != texts[0]; });
    return other == texts.end() ? 0 : other - texts.begin();
  };

  for (const auto& [setting, value] : settings) {
    if (const auto peer = dissenter()) {
      throw std::invalid_argument(concat("ranks disagree on ", setting, ": rank 0 has ", texts[0],
                                         ", rank ", peer, " has ", texts[peer],
                                         "; it must be the same on all"));
    }
  }
  // Until there is a roster, the ranks watch each other's process ids.
  std::vector<Process> processes(readers.size());
  std::ranges::transform(readers, processes.begin(), &MessageReader::get<Process>);
  bootstrap.watch([processes](int peer) { return processes[peer].hasExited(); });
  Agreement agreement{.topology = {.worldSize = bootstrap.worldSize(),
                                   .device = options.device.type,
                                   .deterministic = options.deterministic,
                                   .maxBytes = options.maxBytes,
                                   .maxBlocks = options.maxBlocks},
                      .transport = transport,
                      .neighbours = nullptr,
                      .tunings = options.tunings,
                      .ncclWindow = options.ncclWindow};
  for (size_t rank = 0; rank < readers.size(); ++rank) {
    const std::string veto = readers[rank].getText();
    if (!veto.empty() && transport != Transport::kP2p && agreement.whyNoPeerAccess.empty()) {
      agreement.whyNoPeerAccess = concat("rank ", rank, " has ", veto);
    }
  }
  if (const auto peer = dissenter()) {
    agreement.topology.whyNoPeerMemory = concat("ranks 0 and ", peer, " are on different hosts");
    agreement.hosts = Hosts::of(texts, bootstrap.rank());
    for (MessageReader& reader : readers) {
      agreement.checkCalls |= reader.get<bool>();
    }
    return agreement;
  }
  agreement.checkCalls = true;
  try {
    agreement.neighbours = std::make_unique<Neighbours>(bootstrap);
  } catch (const Unavailable& error) {
    agreement.topology.whyNoPeerMemory = error.what();
  }
  return agreement;
}

}  // namespace car
