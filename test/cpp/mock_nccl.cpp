#include "mock_nccl.h"

#include <utility>

namespace car::test {
namespace {

thread_local bool hasGpu = false;
// As in NCCL, a window's handle is there only once the communicator's state says so.
nccl::Window* awaitedWindow = nullptr;

nccl::Result end(std::atomic<int>& count) {
  MockNccl::instance().callsWithoutGpu += hasGpu ? 0 : 1;
  ++count;
  return nccl::kSuccess;
}

nccl::Result counted(auto& count) {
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
    if (nccl::Window* window = std::exchange(awaitedWindow, nullptr)) {
      *window = static_cast<nccl::Window>(MockNccl::instance().registered);
    }
    *state = MockNccl::instance().state;
    return nccl::kSuccess;
  };
  mock.commAbort = [](nccl::Comm /*comm*/) { return end(MockNccl::instance().aborts); };
  mock.commDestroy = [](nccl::Comm /*comm*/) { return end(MockNccl::instance().destroys); };
  mock.getErrorString = [](nccl::Result /*result*/) { return "a system error"; };
  mock.getLastError = [](nccl::Comm /*comm*/) { return "the socket is closed"; };
  mock.getVersion = [](int* version) {
    *version = MockNccl::instance().version;
    return nccl::kSuccess;
  };
  mock.groupStart = mock.groupEnd = [] { return nccl::kSuccess; };
  mock.allReduce = [](auto... /*arguments*/) { return counted(MockNccl::instance().sums); };
  mock.send = [](auto... /*arguments*/) { return counted(MockNccl::instance().sends); };
  mock.recv = [](auto... /*arguments*/) { return nccl::kSuccess; };
  mock.memAlloc = [](void** memory, size_t /*bytes*/) {
    *memory = &MockNccl::instance();
    return counted(MockNccl::instance().allocations);
  };
  mock.memFree = [](void* /*memory*/) {
    MockNccl& own = MockNccl::instance();
    own.earlyFrees += own.destroys + own.aborts == 0 ? 1 : 0;
    --own.allocations;
    return nccl::kSuccess;
  };
  mock.commWindowRegister = [](nccl::Comm /*comm*/, void* memory, size_t /*bytes*/,
                               nccl::Window* window, int /*flags*/) {
    MockNccl::instance().registered = memory;
    *window = nullptr;
    awaitedWindow = MockNccl::instance().hasSymmetricMemory ? window : nullptr;
    return nccl::kSuccess;
  };
  return mock;
}

Mapping adopt(void* data, const std::function<void()>& release) {
  return {static_cast<std::byte*>(data), [release](std::byte* /*data*/) { release(); }};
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
  return {api, onGpu, [](Stream /*stream*/) { return true; }, adopt, maxBlocks};
}

}  // namespace car::test
