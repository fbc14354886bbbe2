#include "mock_nccl.h"

namespace car::test {
namespace {

thread_local bool hasGpu = false;

nccl::Result end(std::atomic<int>& count) {
  MockNccl::instance().callsWithoutGpu += hasGpu ? 0 : 1;
  ++count;
  return nccl::kSuccess;
}

nccl::Api api() {
  nccl::Api mock{};
  mock.getUniqueId = [](nccl::UniqueId* /*id*/) { return nccl::kSuccess; };
  mock.commInitRankConfig = [](nccl::Comm* comm, int /*worldSize*/, nccl::UniqueId /*id*/,
                               int /*rank*/, nccl::Config* config) {
    *comm = reinterpret_cast<nccl::Comm>(&MockNccl::instance());
    MockNccl::instance().config = *config;
    return MockNccl::instance().started.load();
  };
  mock.commGetAsyncError = [](nccl::Comm /*comm*/, nccl::Result* state) {
    *state = MockNccl::instance().state;
    return nccl::kSuccess;
  };
  mock.commAbort = [](nccl::Comm /*comm*/) { return end(MockNccl::instance().aborts); };
  mock.commDestroy = [](nccl::Comm /*comm*/) { return end(MockNccl::instance().destroys); };
  mock.getErrorString = [](nccl::Result /*result*/) { return "a system error"; };
  mock.getLastError = [](nccl::Comm /*comm*/) { return "the socket is closed"; };
  return mock;
}

void onGpu(const std::function<void()>& job) {
  hasGpu = true;
  job();
  hasGpu = false;
}

}  // namespace

MockNccl& MockNccl::instance() {
  static MockNccl mock;
  return mock;
}

NcclLink::Setup MockNccl::setup(std::optional<int> maxBlocks) {
  return {api, onGpu, maxBlocks};
}

}  // namespace car::test
