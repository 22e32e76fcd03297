// What the files of the runtime library share.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "device.h"

// Returns from the caller if `call` fails.
#define TRY(call)                                           \
  do {                                                      \
    if (cudaError_t error_ = (call)) return status(error_); \
  } while (0)

namespace fakegpu {

// runtime.cpp

// What a call on `device` returns, which also becomes the thread's last error. A sticky error
// comes before any other.
cudaError_t status(cudaError_t error = cudaSuccess);
cudaError_t status_on(int device, cudaError_t error = cudaSuccess);

// Makes a context on the thread's current device if it has none, as most calls do.
cudaError_t need_context(const char* call = __builtin_FUNCTION());

// cards.cpp. A card is a GPU of the machine, and a device is a card as one process numbers it.

constexpr int kMaxCards = 16;

int card_count();
size_t card_size();
cudaUUID_t card_uuid(int card);
std::string card_name(int card);   // "GPU-" and the UUID.
std::vector<int> visible_cards();  // By device.

struct Holder {
  int pid;
  size_t bytes;
};

std::vector<Holder> holders(int card);
size_t free_memory(int card);
bool claim_memory(int card, size_t size);  // False if there is no room.
void return_memory(int card, size_t size);

// graphs.cpp

// A place in a capture, with how many nodes of each stream come before it.
struct CapturePoint {
  unsigned long long id;
  std::map<Stream*, size_t> after;
};

// False, and nothing is done, if the stream is not capturing.
bool capture_node(Stream& stream, const Node& node);

std::optional<CapturePoint> capture_point(Stream& stream);

// Makes the stream part of the point's capture, behind that point.
cudaError_t join_capture(Stream& stream, const CapturePoint& point);

// Each of these gives the error of a call that a capture forbids, and invalidates that capture.
cudaError_t unsafe_call();  // Which depends on the capture modes.
cudaError_t observe_stream(Stream& stream);
cudaError_t observe_device(int device);
cudaError_t observe_point(const CapturePoint& point);

}  // namespace fakegpu
