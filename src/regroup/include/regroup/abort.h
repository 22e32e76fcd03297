// Wait loops that an abort can end, for host C++17 and CUDA.
//
// A loop that spins on a lost peer must neither spin for ever nor trap, since a trap ruins the
// CUDA context. These loops return instead. The caller records why and leaves, and Python turns
// the record into an exception with regroup.raise_for().

#ifndef REGROUP_ABORT_H
#define REGROUP_ABORT_H

#include <stdint.h>

#include <chrono>

#ifdef __CUDACC__
#define REGROUP_HOST_DEVICE __host__ __device__
// `ready` may be callable on one side only, and nvcc would warn about the side that is not used.
#define REGROUP_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define REGROUP_HOST_DEVICE
#define REGROUP_EITHER_SIDE
#endif

namespace regroup {

// regroup.raise_for() relies on these numbers.
enum class Wait { ready = 0, aborted = 1, timed_out = 2 };

namespace detail {

// A device reads the flag across PCIe, so it must not do that on every spin.
constexpr uint64_t look_interval_ns = 100'000;

REGROUP_HOST_DEVICE inline uint64_t now_ns() {
#ifdef __CUDA_ARCH__
  uint64_t now;  // Not clock64(), which counts one SM's cycles at whatever speed it has now.
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) : : "memory");
  return now;
#else
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return static_cast<uint64_t>(std::chrono::duration_cast<std::chrono::nanoseconds>(now).count());
#endif
}

REGROUP_HOST_DEVICE inline bool is_set(const volatile uint32_t* flag) {
  if (flag == nullptr) return false;
#ifdef __CUDA_ARCH__
  return *flag != 0;
#else
  return __atomic_load_n(flag, __ATOMIC_RELAXED) != 0;
#endif
}

}  // namespace detail

// Spins until `ready()` is true, the flag is set, or `timeout_ns` has passed.
//
// `flag` is abort_flag()'s address (its device address in a kernel), or null for a wait that only
// times out. A flag that is already set wins over `ready`, which is then never called: the step is
// void, and a loop whose data keeps coming has to stop too. An abort also wins over a timeout.
// `ready` has to do its own acquire load of whatever it watches.
REGROUP_EITHER_SIDE
template <class Ready>
[[nodiscard]] REGROUP_HOST_DEVICE Wait wait_until(Ready ready, const volatile uint32_t* flag,
                                                  uint64_t timeout_ns) {
  if (detail::is_set(flag)) return Wait::aborted;
  if (ready()) return Wait::ready;

  // Only differences of times are compared, so no timeout is large enough to overflow.
  const uint64_t started_ns = detail::now_ns();
  uint64_t waited_ns = 0;
  uint64_t looked_ns = 0;
  while (true) {
    // Asked after the clock was read, so a thread that slept past its deadline sees what came.
    if (ready()) return Wait::ready;
    if (waited_ns >= timeout_ns) return detail::is_set(flag) ? Wait::aborted : Wait::timed_out;
    if (waited_ns - looked_ns >= detail::look_interval_ns) {
      if (detail::is_set(flag)) return Wait::aborted;
      looked_ns = waited_ns;
    }
    const uint64_t now_ns = detail::now_ns();
    // A device's timer is not promised to be monotonic, and a step back must not wrap around.
    if (now_ns > started_ns) waited_ns = now_ns - started_ns;
  }
}

// wait_until for a whole thread block. Every thread must call it, as with __syncthreads(), and
// every thread gets the same result, so all can leave without stranding one at a later barrier.
// Only the first thread's arguments are used. On the host, a block is the one calling thread.
REGROUP_EITHER_SIDE
template <class Ready>
[[nodiscard]] REGROUP_HOST_DEVICE Wait block_wait_until(Ready ready, const volatile uint32_t* flag,
                                                        uint64_t timeout_ns) {
#ifdef __CUDA_ARCH__
  const bool first = threadIdx.x == 0 && threadIdx.y == 0 && threadIdx.z == 0;
  const Wait result = first ? wait_until(ready, flag, timeout_ns) : Wait::ready;
  // Votes rather than a shared variable, which the next wait could overwrite under a slow reader.
  if (!__syncthreads_or(result != Wait::ready)) return Wait::ready;
  return __syncthreads_or(result == Wait::aborted) ? Wait::aborted : Wait::timed_out;
#else
  return wait_until(ready, flag, timeout_ns);
#endif
}

// Keeps the first failure in `*outcome`, a 32-bit integer that starts as zero. `ready` writes
// nothing. The word may be mapped host memory, so a device uses no atomic on it: of two device
// threads that fail at the same moment, either may be the one that is kept.
template <class Word>
REGROUP_HOST_DEVICE void record(volatile Word* outcome, Wait result) {
  static_assert(sizeof(Word) == 4 && Word(1) / 2 == 0, "the outcome must be a 32-bit integer");
  if (result == Wait::ready) return;
#ifdef __CUDA_ARCH__
  if (*outcome == 0) *outcome = static_cast<Word>(result);
#else
  Word clear = 0;
  __atomic_compare_exchange_n(outcome, &clear, static_cast<Word>(result), false, __ATOMIC_RELEASE,
                              __ATOMIC_RELAXED);
#endif
}

}  // namespace regroup

#undef REGROUP_EITHER_SIDE

#endif  // REGROUP_ABORT_H
