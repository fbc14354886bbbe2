// Set-up ends alike on all ranks whatever breaks on one, and gives strangers nothing.

#include <sys/socket.h>
#include <sys/un.h>

#include <set>

#include "format/text.h"
#include "link/message.h"
#include "link/posix.h"
#include "rank.h"

namespace car::test {
namespace {

using SetUps = OnRanks;

constexpr int kOddRank = 1;
constexpr uid_t kNobody = 65534;

// Lets a test see, change or refuse each value before it is stored.
class TappedStore final : public Store {
 public:
  using Tap = std::function<void(std::string& value)>;

  TappedStore(Store& store, Tap tap) : store_(store), tap_(std::move(tap)) {}

  void set(const std::string& key, const std::string& value) override {
    std::string passed = value;
    tap_(passed);
    store_.set(prefix_ + key, passed);
  }

  std::optional<std::string> get(const std::string& key) override {
    return store_.get(prefix_ + key);
  }

 private:
  static inline int count = 0;

  Store& store_;
  Tap tap_;
  std::string prefix_ = concat(++count, "/");
};

// Returns the error of set-up. If there is none, a sum must be right.
std::string connectAndSum(Rank& rank, const TappedStore::Tap& tap) {
  TappedStore store(rank.store, tap);
  std::optional<Communicator> communicator;
  const Options options{
      .device = rank.device, .timeout = std::chrono::seconds(60), .loadNccl = false};
  const std::string error = thrownBy<std::exception>(
      [&] { communicator.emplace(store, rank.index, rank.worldSize, options); });
  if (communicator) {
    const int64_t one = 1;
    const auto data = rank.upload(std::vector{1 << rank.index});
    const TensorView tensor{data.get(), DType::kInt32, {&one, 1}};
    communicator->allreduce(tensor, tensor);
    communicator->check();
    EXPECT_EQ(rank.download<int>(data, 1)[0], (1 << rank.worldSize) - 1);
  }
  return error;
}

// Expects all ranks to end set-up alike, and returns whether they succeeded.
bool expectAlike(Rank& rank, const std::string& error) {
  const std::string verdicts = rank.joinAll(error.empty() ? "y" : "n");
  EXPECT_EQ(std::set(verdicts.begin(), verdicts.end()).size(), 1) << error;
  EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "timed out", error);
  return verdicts[0] == 'y';
}

// Harms the first value that one rank stores, then the second, and so on to the last.
void harmEachValue(Rank& rank, int harmed, const TappedStore::Tap& harm) {
  int failures = 0;
  for (int stage = 1, values = 1; values >= stage - 1; ++stage) {
    SCOPED_TRACE(concat("value ", stage, " of rank ", harmed));
    int seen = 0;
    const std::string error = connectAndSum(rank, [&](std::string& value) {
      if (rank.index == harmed && ++seen == stage) {
        harm(value);
      }
    });
    failures += expectAlike(rank, error) ? 0 : 1;
    values = std::stoi(rank.joinAll(rank.index == harmed ? concat(seen) : ""));
  }
  EXPECT_GT(failures, 1);
}

TEST_P(SetUps, EachStageMayFailOnOneRank) {
  run([](Rank& rank) {
    for (const int harmed : {0, kOddRank}) {
      harmEachValue(rank, harmed, [](std::string& /*value*/) { throw Error("the store is down"); });
    }
  });
}

TEST_P(SetUps, EachMessageMayBeCutShort) {
  run([](Rank& rank) {
    for (const int harmed : {0, kOddRank}) {
      harmEachValue(rank, harmed, [](std::string& value) { value.resize(value.size() / 3); });
    }
  });
}

TEST_P(SetUps, ARankThatDiesOnceItHasJoinedIsNamed) {
  // A rank's first stored value is its count of attempts, and with the second it joins.
  for (const int last : {3, 4, 5}) {
    run([last](Rank& rank) {
      int seen = 0;
      const std::string error = connectAndSum(rank, [&](const std::string& /*value*/) {
        if (rank.index == kOddRank && ++seen == last) {
          _exit(0);
        }
      });
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "rank 1 exited during set-up", error);
    });
  }
}

TEST_P(SetUps, AGroupMayShrinkAndGrowOnOneStore) {
  run([](Rank& rank) {
    for (const int size : {3, 2, 3}) {
      if (rank.index < size) {
        const Communicator communicator(
            rank.store, rank.index, size,
            {.device = rank.device, .timeout = std::chrono::seconds(60), .loadNccl = false});
        EXPECT_EQ(communicator.worldSize(), size);
      }
      rank.barrier();
    }
  });
}

size_t openDescriptors() {
  const std::filesystem::directory_iterator files("/proc/self/fd");
  return std::distance(begin(files), end(files));
}

FileDescriptor callOn(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(&address.sun_path[1], name.size());
  FileDescriptor connection(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0));
  if (connection.get() < 0) {
    throwErrno("opening a socket");
  }
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  return connect(connection.get(), reinterpret_cast<sockaddr*>(&address), length) == 0
             ? std::move(connection)
             : FileDescriptor();
}

FileDescriptor say(const std::string& name, const std::string& words) {
  FileDescriptor connection = callOn(name);
  EXPECT_EQ(send(connection.get(), words.data(), words.size(), 0), words.size());
  return connection;
}

// Runs `visit` on rank 0's socket once it listens, before any peer knows of it. The connections
// that it returns must get nothing.
void expectNoHarm(Rank& rank,
                  const std::function<std::vector<FileDescriptor>(const std::string&,
                                                                  const std::string&)>& visit) {
  std::vector<FileDescriptor> strangers;
  const std::string error = connectAndSum(rank, [&](const std::string& value) {
    if (rank.index == 0 && strangers.empty() && value.find("mylib-car-") == sizeof(uint64_t)) {
      MessageReader card(value);
      const std::string name = card.getText();
      strangers = visit(name, card.getText());
    }
  });
  EXPECT_EQ(error, "");
  EXPECT_EQ(strangers.empty(), rank.index != 0);
  for (const FileDescriptor& stranger : strangers) {
    char byte = 0;
    EXPECT_LE(recv(stranger.get(), &byte, 1, 0), 0);
  }
}

TEST_P(SetUps, StrayConnectionsGetNothingAndHarmNothing) {
  run([](Rank& rank) {
    const auto visit = [](const std::string& name, const std::string& secret) {
      std::vector<FileDescriptor> strangers;
      strangers.push_back(callOn(name));
      // The strangers send another job's secret, a greeting that is cut short, greetings that name
      // no peer, and garbage.
      for (const std::string& words : {randomToken(16) + " 1", secret.substr(0, 9), secret + " 0",
                                       secret + " 99", std::string(100'000, 'x')}) {
        strangers.push_back(say(name, words));
      }
      // More strangers connect until the backlog is full.
      while (callOn(name)) {
      }
      return strangers;
    };
    expectNoHarm(rank, visit);
    const size_t before = openDescriptors();
    expectNoHarm(rank, visit);
    EXPECT_TRUE(rank.onGpu() || openDescriptors() == before);
  });
}

TEST_P(SetUps, AnotherUserGetsNothingEvenWithTheSecret) {
  if (geteuid() != 0) {
    GTEST_SKIP() << "only root can act as another user";
  }
  run([](Rank& rank) {
    expectNoHarm(rank, [](const std::string& name, const std::string& secret) {
      std::vector<FileDescriptor> strangers;
      EXPECT_EQ(seteuid(kNobody), 0);
      strangers.push_back(say(name, secret + " 1"));
      EXPECT_EQ(seteuid(0), 0);
      return strangers;
    });
  });
}

INSTANTIATE_TEST_SUITE_P(, SetUps,
                         testing::ValuesIn(placements({DeviceType::kCpu, DeviceType::kCuda}, {3})),
                         nameOf);

}  // namespace
}  // namespace car::test
