#include "rank.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#if CAR_HAS_CUDA
#include <cuda_runtime_api.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#ifdef __SANITIZE_THREAD__
// GCC's ThreadSanitizer does not see this way of locking, and takes each unlock for an error.
extern "C" int pthread_mutex_clocklock(pthread_mutex_t* mutex, clockid_t clock,
                                       const timespec* deadline) {
  for (timespec now{}; pthread_mutex_trylock(mutex) != 0; usleep(100)) {
    clock_gettime(clock, &now);
    if (std::tie(now.tv_sec, now.tv_nsec) >= std::tie(deadline->tv_sec, deadline->tv_nsec)) {
      return ETIMEDOUT;
    }
  }
  return 0;
}
#endif

namespace car::test {
namespace {

constexpr unsigned kTimeoutSeconds = 180;

pid_t inChild(const std::function<int()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(kTimeoutSeconds);
    const int status = body();
#ifdef __SANITIZE_ADDRESS__
    __lsan_do_leak_check();
#endif
    std::fflush(nullptr);
    _exit(status);
  }
  return child;
}

int statusOf(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

// Asks in a child, since CUDA does not survive a fork.
int gpuCount() {
  static const int kCount = statusOf(inChild([] {
    int count = 0;
#if CAR_HAS_CUDA
    cudaGetDeviceCount(&count);
#endif
    return count;
  }));
  return kCount;
}

Device prepareDevice(Placement placement, int rank) {
  const bool shared = gpuCount() < placement.worldSize;
  const Device device{placement.device, shared ? 0 : rank};
#if CAR_HAS_CUDA
  if (device.type == DeviceType::kCuda) {
    if (shared) {
      // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
      setenv("NCCL_HOSTID", ("car-test-" + std::to_string(rank)).c_str(), 1);
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
      setenv("NCCL_IB_DISABLE", "1", 1);
    }
    EXPECT_EQ(cudaSetDevice(device.index), cudaSuccess);
  }
#endif
  return device;
}

}  // namespace

std::unique_ptr<Communicator> Rank::connect(Options options) {
  options.device = device;
  return std::make_unique<Communicator>(store, index, worldSize, options);
}

std::string Rank::joinAll(const std::string& text) {
  const std::string prefix = "barrier/" + std::to_string(++barriers_) + "/";
  store.set(prefix + std::to_string(index), text);
  std::string all;
  for (int peer = 0; peer < worldSize; ++peer) {
    while (!store.get(prefix + std::to_string(peer))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    all += store.get(prefix + std::to_string(peer)).value_or("");
  }
  return all;
}

bool Rank::sharesAHopperGpu() const {
  int generation = 0;
#if CAR_HAS_CUDA
  cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device.index);
#endif
  return onGpu() && generation >= 9 && gpuCount() < worldSize;
}

std::shared_ptr<void> Rank::allocate(size_t bytes) const {
#if CAR_HAS_CUDA
  if (onGpu()) {
    void* data = nullptr;
    EXPECT_EQ(cudaMalloc(&data, bytes + 1), cudaSuccess);
    return {data, cudaFree};
  }
#endif
  return {std::malloc(bytes + 1), std::free};
}

void Rank::copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) {
    return;
  }
#if CAR_HAS_CUDA
  if (onGpu()) {
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

size_t Rank::runInGraph(const std::function<void(Stream)>& queue,
                        [[maybe_unused]] int replays) const {
  size_t nodes = 0;
  if (!onGpu()) {
    queue(nullptr);
    return nodes;
  }
#if CAR_HAS_CUDA
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeThreadLocal);
  queue(cudaStreamPerThread);
  cudaStreamEndCapture(cudaStreamPerThread, &graph);
  cudaGraphGetNodes(graph, nullptr, &nodes);
  cudaGraphInstantiate(&runnable, graph);
  for (int replay = 0; replay < replays; ++replay) {
    cudaGraphLaunch(runnable, cudaStreamPerThread);
  }
  cudaStreamSynchronize(cudaStreamPerThread);
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
#endif
  return nodes;
}

std::string nameOf(const testing::TestParamInfo<Placement>& info) {
  return std::string(name(info.param.device)) + "_W" + std::to_string(info.param.worldSize);
}

std::vector<Placement> placements(std::initializer_list<DeviceType> devices,
                                  std::initializer_list<int> worldSizes) {
  std::vector<Placement> all;
  for (const DeviceType device : devices) {
    for (const int worldSize : worldSizes) {
      all.push_back({device, worldSize});
    }
  }
  return all;
}

void OnRanks::SetUp() {
  if (gpuCount() < 1 && GetParam().device == DeviceType::kCuda) {
    GTEST_SKIP() << (CAR_HAS_CUDA != 0 ? "there is no GPU" : "this build has no CUDA kernels");
  }
}

void OnRanks::run(const std::function<void(Rank&)>& body) {
  std::string folder = testing::TempDir() + "car-test-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  std::vector<pid_t> children(GetParam().worldSize);
  for (int index = 0; index < GetParam().worldSize; ++index) {
    children[index] = inChild([&] {
      SCOPED_TRACE("rank " + std::to_string(index));
      Rank rank(index, GetParam().worldSize, prepareDevice(GetParam(), index), folder);
      // A process that starts after a set-up was given up takes that for an earlier job's.
      rank.barrier();
      EXPECT_EQ(thrownBy<std::exception>([&] { body(rank); }), "");
      return HasFailure() ? 1 : 0;
    });
  }
  for (size_t index = 0; index < children.size(); ++index) {
    EXPECT_EQ(statusOf(children[index]), 0)
        << "rank " << index << " (a negative status is a signal)";
  }
  std::filesystem::remove_all(folder);
}

}  // namespace car::test
