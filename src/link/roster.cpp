#include "link/roster.h"

#include <pthread.h>

#include <cerrno>

namespace car {
namespace {

pthread_mutex_t* mutexOf(const Mapping& seat) {
  return reinterpret_cast<pthread_mutex_t*>(seat.get());
}

}  // namespace

void Roster::Keeper::hold(Mapping seat) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(mutexOf(seat), &attributes);
  if (errno != 0) {
    throwErrno("making a robust mutex");
  }
  pthread_mutexattr_destroy(&attributes);

  std::promise<void> locked;
  const std::future<void> isLocked = locked.get_future();
  thread_ = std::thread([seat = std::move(seat), locked = std::move(locked),
                         released = released_.get_future()]() mutable {
    pthread_setname_np(pthread_self(), "car-roster");
    pthread_mutex_lock(mutexOf(seat));
    locked.set_value();
    released.wait();
    pthread_mutex_unlock(mutexOf(seat));
  });
  isLocked.wait();
}

void Roster::Keeper::release() {
  if (thread_.joinable()) {
    released_.set_value();
    thread_.join();
  }
}

Roster::Roster(Mesh& mesh) : rank_(mesh.rank()) {
  HostMemory memory;
  seats_ = makeHeap(mesh, memory, sizeof(pthread_mutex_t),
                    [&](const Mapping& seat) { keeper_.hold(seat); });
}

bool Roster::isGone(int peer) const {
  if (peer == rank_) {
    return false;
  }
  pthread_mutex_t* mutex = mutexOf(seats_.parts[peer]);
  const int result = pthread_mutex_trylock(mutex);
  if (result == EOWNERDEAD) {
    pthread_mutex_consistent(mutex);
  }
  if (result == 0 || result == EOWNERDEAD) {
    pthread_mutex_unlock(mutex);
  }
  return result != EBUSY;
}

}  // namespace car
