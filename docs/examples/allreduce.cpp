// Two CPU ranks, here as threads, add up their vectors.
#include <car/communicator.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <iostream>

namespace {

float sumOnRank(const std::filesystem::path& folder, int rank) {
  car::FileStore store(folder);
  car::Communicator communicator(store, rank, /*worldSize=*/2);

  std::array<float, 3> values{1, 2, 10.0F * static_cast<float>(rank + 1)};
  const std::array<int64_t, 1> sizes{3};
  const car::TensorView tensor{values.data(), car::DType::kFloat32, sizes};
  communicator.allreduce(tensor, tensor);
  return values[2];
}

}  // namespace

int main() {
  std::string folder = std::filesystem::temp_directory_path() / "car-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    return EXIT_FAILURE;
  }
  auto other = std::async(std::launch::async, sumOnRank, folder, 1);
  const float sum = sumOnRank(folder, 0);
  const bool right = other.get() == sum && sum == 30;
  std::filesystem::remove_all(folder);
  std::cout << "10 + 20 = " << sum << '\n';
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
