// Prints one sample of four figures: a round trip between two threads in ns, with a bare spin and
// with wait_until, then the same pair, in µs, for 10,000 waits in a row after an abort.

#include <regroup/abort.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
constexpr int batches = 200, trips = 1000, waits = 10'000;
constexpr uint64_t timeout_ns = 30'000'000'000;

struct alignas(128) Word {
  std::atomic<int> value{0};
};
Word ping, pong;
alignas(128) volatile uint32_t flag = 0;

double ns_since(Clock::time_point start) {
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

void pin(const char* core) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(std::atoi(core), &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) {
    std::perror("sched_setaffinity");
    std::_Exit(1);
  }
}

void await(const Word& word, int turn, bool bare) {
  const auto ready = [&] { return word.value.load(std::memory_order_acquire) == turn; };
  if (bare) {
    while (!ready()) {
    }
  } else if (regroup::wait_until(ready, &flag, timeout_ns) != regroup::Wait::ready) {
    std::fputs("the other thread never answered\n", stderr);
    std::_Exit(1);
  }
}

// The two kinds of wait take turns, and the median drops the batches that lost their core.
void ping_pong(const char* core, const char* other_core) {
  std::thread other([&] {
    pin(other_core);
    for (int batch = 0, turn = 0; batch < batches; ++batch) {
      for (int trip = 0; trip < trips; ++trip) {
        await(ping, ++turn, batch % 2 == 0);
        pong.value.store(turn, std::memory_order_release);
      }
    }
  });
  pin(core);
  std::vector<double> trip_ns[2];
  for (int batch = 0, turn = 0; batch < batches; ++batch) {
    const auto start = Clock::now();
    for (int trip = 0; trip < trips; ++trip) {
      ping.value.store(++turn, std::memory_order_release);
      await(pong, turn, batch % 2 == 0);
    }
    trip_ns[batch % 2].push_back(ns_since(start) / trips);
  }
  other.join();
  std::printf("%f %f\n", median(trip_ns[0]), median(trip_ns[1]));
}

void unwind() {
  const auto never = [] { return ping.value.load(std::memory_order_acquire) < 0; };
  flag = 1;
  auto start = Clock::now();
  for (int i = 0; i < waits; ++i) {
    while (!never() && flag == 0) {
    }
  }
  const double bare_ns = ns_since(start);
  start = Clock::now();
  for (int i = 0; i < waits; ++i) {
    if (regroup::wait_until(never, &flag, timeout_ns) != regroup::Wait::aborted) {
      std::fputs("a wait missed the abort\n", stderr);
      std::exit(1);
    }
  }
  std::printf("%f %f\n", bare_ns / 1e3, ns_since(start) / 1e3);
}

}  // namespace

int main(int count, char** words) {
  if (count != 3) {
    std::fputs("usage: wait_loops CORE OTHER_CORE\n", stderr);
    return 2;
  }
  ping_pong(words[1], words[2]);
  unwind();
}
