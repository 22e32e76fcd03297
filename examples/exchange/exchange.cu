// Dispatch and combine, as in a mixture of experts. Every rank sends its tokens to every expert,
// expert e multiplies them by e + 1 and sends them back, and the owner adds up the replies.
// nvcc builds this as a kernel of one block, and `g++ -x c++` as a block of one thread.

#include <regroup/abort.h>

struct Exchange {  // exchange.py has the same fields.
  int32_t* mail;   // Shared: [leg][to][from], each box a step number and then `width` values.
  const int32_t* tokens;
  int32_t* sums;
  int32_t* outcome;
  const uint32_t* flag;
  uint64_t timeout_ns;
  int32_t rank, ranks, width, step;
};

namespace {

enum Leg { dispatch, combine };
using Box = volatile int32_t*;

#ifdef __CUDACC__
#define BLOCK __device__
BLOCK int thread() { return threadIdx.x; }
BLOCK int threads() { return blockDim.x; }
BLOCK void fence() { __threadfence_system(); }
BLOCK void barrier() { __syncthreads(); }
#else
#define BLOCK
int thread() { return 0; }
int threads() { return 1; }
void fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void barrier() {}
#endif

BLOCK Box box(const Exchange& x, Leg leg, int to, int from) {
  return x.mail + ((leg * x.ranks + to) * x.ranks + from) * (1 + x.width);
}

BLOCK void send(const Exchange& x, Box to, const volatile int32_t* values, int factor) {
  for (int i = thread(); i < x.width; i += threads()) to[1 + i] = factor * values[i];
  fence();  // Every thread's values must be visible before the step number is.
  barrier();
  if (thread() == 0) to[0] = x.step;
}

// False in every thread if the values never came, and the caller must then leave.
[[nodiscard]] BLOCK bool receive(const Exchange& x, Box from) {
  const auto arrived = [&] {
    if (from[0] != x.step) return false;
    fence();
    return true;
  };
  const regroup::Wait result = regroup::block_wait_until(arrived, x.flag, x.timeout_ns);
  if (thread() == 0) regroup::record(x.outcome, result);
  return result == regroup::Wait::ready;
}

BLOCK void run(const Exchange& x) {
  for (int expert = 0; expert < x.ranks; ++expert) {
    send(x, box(x, dispatch, expert, x.rank), x.tokens, 1);
  }
  for (int owner = 0; owner < x.ranks; ++owner) {
    const Box request = box(x, dispatch, x.rank, owner);
    if (!receive(x, request)) return;
    send(x, box(x, combine, owner, x.rank), request + 1, x.rank + 1);
  }
  for (int expert = 0; expert < x.ranks; ++expert) {
    const Box reply = box(x, combine, x.rank, expert);
    if (!receive(x, reply)) return;
    for (int i = thread(); i < x.width; i += threads()) x.sums[i] += reply[1 + i];
  }
}

}  // namespace

// One step. Returns null, or the words of a CUDA error. An abort is no error: see `outcome`.
#ifdef __CUDACC__
__global__ void kernel(Exchange x) { run(x); }

extern "C" const char* exchange(Exchange x) {
  // Mapping the mail at every step keeps this short. A real exchange would map it once.
  int32_t* const mail = x.mail;
  const size_t bytes = sizeof(int32_t) * 2 * x.ranks * x.ranks * (1 + x.width);
  cudaError_t error = cudaHostRegister(mail, bytes, cudaHostRegisterMapped);
  if (error) return cudaGetErrorString(error);
  error = cudaHostGetDevicePointer(&x.mail, mail, 0);
  if (!error) {
    kernel<<<1, 128>>>(x);
    error = cudaGetLastError();
  }
  if (!error) error = cudaDeviceSynchronize();
  cudaHostUnregister(mail);
  return error ? cudaGetErrorString(error) : nullptr;
}
#else
extern "C" const char* exchange(Exchange x) {
  run(x);
  return nullptr;
}
#endif
