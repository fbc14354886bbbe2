// Times the C++ API beside MPI_Allreduce, for cpu_mpi.py: float32 sums, out of place.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <vector>

#include "car/communicator.h"

namespace {

constexpr int kRounds = 15;

// Of the slowest rank.
double microsecondsOf(const std::function<void()>& call, int calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  call();
  const double began = MPI_Wtime();
  for (int i = 0; i < calls; ++i) {
    call();
  }
  double seconds = MPI_Wtime() - began;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds * 1e6 / calls;
}

void race(car::Communicator& communicator, int count) {
  const int ranks = communicator.worldSize();
  std::vector<float> input(count);
  std::vector<float> output(count);
  std::vector<float> expected(count);
  for (int i = 0; i < count; ++i) {
    input[i] = static_cast<float>(i % 1009 * (communicator.rank() + 1));
    expected[i] = static_cast<float>(i % 1009 * ranks * (ranks + 1)) / 2;
  }
  const std::array<int64_t, 1> sizes{count};
  const std::array<std::function<void()>, 2> calls{
      [&] {
        communicator.allreduce({input.data(), car::DType::kFloat32, sizes},
                               {output.data(), car::DType::kFloat32, sizes});
      },
      [&] {
        MPI_Allreduce(input.data(), output.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      }};
  std::array<std::array<double, kRounds>, 2> times{};
  for (int round = 0; round < kRounds; ++round) {
    for (size_t who = 0; who < calls.size(); ++who) {
      std::ranges::fill(output, -1.0F);
      times[who][round] = microsecondsOf(calls[who], std::clamp((1 << 23) / count, 4, 1000));
      if (output != expected) {
        throw std::runtime_error("a sum was wrong");
      }
    }
  }
  std::ranges::for_each(times, std::ranges::sort);
  if (communicator.rank() == 0) {
    std::printf("%zu %f %f\n", count * sizeof(float), times[0][kRounds / 2], times[1][kRounds / 2]);
  }
}

}  // namespace

// The argument is an empty folder, for set-up.
int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  car::FileStore store(arguments[1]);
  car::Communicator communicator(store, rank, ranks);
  for (int elements = 1 << 11; elements <= 1 << 22; elements *= 2) {
    race(communicator, elements);
  }
  MPI_Finalize();
}
