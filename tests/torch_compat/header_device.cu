// The device's side of regroup/abort.h, on one card. Status 0 says that all of it holds.

#include <regroup/abort.h>

#include <cstdio>
#include <cstdlib>

#define CHECK(fact) \
  ((fact) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #fact), std::exit(1)))

using regroup::Wait;

constexpr int blocks = 2, columns = 32, rows = 3;

struct Shared {
  uint32_t flag, data, spinning, outcome;
  Wait results[blocks * rows * columns];
};

__global__ void wait_for_data(volatile Shared* shared, uint64_t timeout_ns) {
  const auto ready = [=] {
    shared->spinning = 1;
    __threadfence_system();
    return shared->data != 0;
  };
  const Wait result = regroup::block_wait_until(ready, &shared->flag, timeout_ns);
  regroup::record(&shared->outcome, result);
  shared->results[(blockIdx.x * rows + threadIdx.y) * columns + threadIdx.x] = result;
}

// Runs the kernel, sets `word` (if any) once it spins, and checks what every thread was told.
void expect(Wait expected, volatile Shared* shared, volatile uint32_t* word, uint64_t timeout_ns) {
  shared->flag = shared->data = shared->spinning = 0;
  Shared* mapped;
  CHECK(cudaHostGetDevicePointer(&mapped, const_cast<Shared*>(shared), 0) == cudaSuccess);
  wait_for_data<<<blocks, dim3(columns, rows)>>>(mapped, timeout_ns);
  CHECK(cudaGetLastError() == cudaSuccess);
  const auto spinning = [=] { return shared->spinning != 0; };
  CHECK(regroup::wait_until(spinning, nullptr, 60'000'000'000) == Wait::ready);
  if (word != nullptr) *word = 1;
  CHECK(cudaDeviceSynchronize() == cudaSuccess);
  for (const Wait result : shared->results) CHECK(result == expected);
}

int main() {
  Shared* shared;
  CHECK(cudaHostAlloc(&shared, sizeof *shared, cudaHostAllocMapped) == cudaSuccess);
  *shared = {};
  expect(Wait::aborted, shared, &shared->flag, UINT64_MAX);
  expect(Wait::timed_out, shared, nullptr, 1'000'000);
  expect(Wait::ready, shared, &shared->data, UINT64_MAX);  // The context is still good.
  CHECK(shared->outcome == 1);
}
