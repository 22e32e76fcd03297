// The host's side of regroup/abort.h. The argument names a case, and status 0 says that it holds.

#include <regroup/abort.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

#define CHECK(fact) \
  ((fact) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #fact), std::exit(1)))

using regroup::block_wait_until, regroup::record, regroup::Wait, regroup::wait_until;
using Clock = std::chrono::steady_clock;

static_assert(int(Wait::ready) == 0 && int(Wait::aborted) == 1 && int(Wait::timed_out) == 2);

constexpr uint64_t forever = UINT64_MAX, ms = 1'000'000;
const auto always = [] { return true; };
const auto never = [] { return false; };
uint32_t flag = 0;

void outlast(uint64_t ns) { std::this_thread::sleep_for(std::chrono::nanoseconds(ns)); }

void ready_ends_the_wait() {
  CHECK(wait_until(always, &flag, 0) == Wait::ready);
  CHECK(wait_until([calls = 0]() mutable { return ++calls == 1000; }, &flag, forever) ==
        Wait::ready);
}

void a_set_flag_wins_before_the_first_spin() {
  flag = 0x80000000;  // Any bit counts.
  int calls = 0;
  CHECK(wait_until([&] { return ++calls > 0; }, &flag, forever) == Wait::aborted);
  CHECK(calls == 0);
}

void another_thread_aborts_a_spinning_wait() {
  std::atomic<int> calls{0};
  std::thread aborter([&] {
    while (calls < 1000) std::this_thread::yield();
    __atomic_store_n(&flag, 1, __ATOMIC_RELAXED);
  });
  CHECK(wait_until([&] { return ++calls == 0; }, &flag, forever) == Wait::aborted);
  aborter.join();
}

void a_timeout_is_never_early() {
  const auto start = Clock::now();
  CHECK(wait_until(never, &flag, 20 * ms) == Wait::timed_out);
  CHECK(Clock::now() - start >= std::chrono::milliseconds(20));
}

void a_null_flag_only_times_out() {
  CHECK(wait_until(never, nullptr, 0) == Wait::timed_out);
  CHECK(wait_until(never, nullptr, ms) == Wait::timed_out);
  CHECK(wait_until(always, nullptr, ms) == Wait::ready);
}

void a_huge_timeout_does_not_overflow() {
  for (const uint64_t timeout : {forever, forever - 1, forever / 2, forever / 2 + 1}) {
    int calls = 0;
    CHECK(wait_until([&] { return ++calls == 10'000; }, &flag, timeout) == Wait::ready);
  }
}

// One slow spin outlasts the interval, so a loop that counted spins would go on for many more.
void the_clock_decides_and_not_a_count_of_spins() {
  int calls = 0;
  const auto slow = [&] {
    outlast(2 * regroup::detail::look_interval_ns);
    CHECK(++calls <= 3);
    return false;
  };
  CHECK(wait_until(slow, &flag, regroup::detail::look_interval_ns) == Wait::timed_out);
  calls = 0;
  CHECK(wait_until([&] { return flag = 1, slow(); }, &flag, forever) == Wait::aborted);
}

void an_abort_wins_over_a_timeout() {
  CHECK(wait_until([] { return flag = 1, false; }, &flag, 0) == Wait::aborted);
}

void what_came_during_a_stall_is_not_a_timeout() {
  int calls = 0;
  const auto stalled = [&] {
    if (++calls == 2) outlast(2 * ms);
    return calls > 2;
  };
  CHECK(wait_until(stalled, &flag, ms) == Wait::ready);
}

void a_block_is_one_thread() {
  CHECK(block_wait_until(always, &flag, 0) == Wait::ready);
  CHECK(block_wait_until(never, &flag, 0) == Wait::timed_out);
  flag = 1;
  CHECK(block_wait_until(never, &flag, forever) == Wait::aborted);
}

void the_first_failure_sticks() {
  int32_t outcome = 0;
  record(&outcome, Wait::ready);
  CHECK(outcome == 0);
  for (const Wait result : {Wait::timed_out, Wait::aborted, Wait::ready}) record(&outcome, result);
  CHECK(outcome == 2);
  volatile uint32_t other = 0;
  for (const Wait result : {Wait::aborted, Wait::timed_out, Wait::ready}) record(&other, result);
  CHECK(other == 1);
}

#define CASE(name) {#name, name}

int main(int count, char** words) {
  const std::map<std::string, void (*)()> cases = {
      CASE(ready_ends_the_wait),
      CASE(a_set_flag_wins_before_the_first_spin),
      CASE(another_thread_aborts_a_spinning_wait),
      CASE(a_timeout_is_never_early),
      CASE(a_null_flag_only_times_out),
      CASE(a_huge_timeout_does_not_overflow),
      CASE(the_clock_decides_and_not_a_count_of_spins),
      CASE(an_abort_wins_over_a_timeout),
      CASE(what_came_during_a_stall_is_not_a_timeout),
      CASE(a_block_is_one_thread),
      CASE(the_first_failure_sticks),
  };
  CHECK(count == 2);
  cases.at(words[1])();
}
