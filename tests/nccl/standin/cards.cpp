// The machine's cards: their names, and which processes hold their memory.
//
// Under FAKEGPU_STATE each process keeps its account in a file, and holds a lock on it. The lock
// says that it lives, and the file's time says when it was last known to.

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "runtime.h"

namespace fakegpu {
namespace {

constexpr int kHeartbeatUs = 20'000;
constexpr std::string_view kSuffix = ".account";

struct Account {
  int pid;
  double release_s;  // How long it stays in force after the process has died.
  size_t bytes[kMaxCards];
};

std::mutex mutex;
Account own;
int own_file = -1;

const char* state_directory() {
  const char* path = getenv("FAKEGPU_STATE");
  return path && *path ? path : nullptr;
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void must(bool succeeded) {
  if (!succeeded) perror("fakegpu: FAKEGPU_STATE"), abort();
}

// A fork inherits the lock, and so keeps the memory held, as it does through the driver's files.
void open_account() {
  own.pid = getpid();
  if (!state_directory()) return;
  if (const char* seconds = getenv("FAKEGPU_RELEASE_S")) own.release_s = atof(seconds);
  mkdir(state_directory(), 0777);
  std::string path = state_directory() + ("/" + std::to_string(own.pid)) + "-XXXXXX";
  own_file = mkostemp(path.data(), O_CLOEXEC);
  must(own_file >= 0 && flock(own_file, LOCK_EX) == 0);
  must(rename(path.c_str(), (path + kSuffix.data()).c_str()) == 0);  // Never seen unlocked.
  if (own.release_s > 0)
    spawn("fakegpu-alive", [] {
      while (futimens(own_file, nullptr) == 0) usleep(kHeartbeatUs);
    });
}

void change_account(int card, ptrdiff_t by) {
  std::lock_guard lock(mutex);
  if (!own.pid) open_account();
  if (own.pid != getpid()) return;  // A fork has no say in its parent's.
  own.bytes[card] += by;
  if (own_file >= 0) must(pwrite(own_file, &own, sizeof own, 0) == sizeof own);
}

// Nothing if it has lapsed, and then its file is removed.
std::optional<Account> read_account(int directory, const char* name) {
  int file = openat(directory, name, O_RDONLY | O_CLOEXEC);
  if (file < 0) return std::nullopt;
  Account account{};
  struct stat about;
  bool alive = flock(file, LOCK_SH | LOCK_NB) != 0;
  if (alive) futimens(file, nullptr);  // A stopped process cannot do this for itself.
  bool whole = read(file, &account, sizeof account) == sizeof account && !fstat(file, &about);
  close(file);
  if (whole && (alive || now() < about.st_mtim.tv_sec + about.st_mtim.tv_nsec * 1e-9 +
                                     account.release_s))
    return account;
  if (!alive) unlinkat(directory, name, 0);
  return std::nullopt;
}

std::vector<Account> accounts() {
  DIR* directory = state_directory() ? opendir(state_directory()) : nullptr;
  std::vector<Account> found;
  if (directory) {
    while (dirent* entry = readdir(directory))
      if (std::string_view(entry->d_name).ends_with(kSuffix))
        if (auto account = read_account(dirfd(directory), entry->d_name)) found.push_back(*account);
    closedir(directory);
  }
  if (std::lock_guard lock(mutex); own_file < 0) found.push_back(own);
  return found;
}

size_t used_memory(int card) {
  size_t used = 0;
  for (const Holder& holder : holders(card)) used += holder.bytes;
  return used;
}

// An entry of CUDA_VISIBLE_DEVICES is a number, or the start of a card's name.
int card_called(const std::string& entry) {
  for (int card = 0; card < card_count(); ++card)
    if (entry == std::to_string(card) || (entry.size() > 4 && card_name(card).starts_with(entry)))
      return card;
  return -1;
}

}  // namespace

int card_count() { return std::min(env_number("FAKEGPU_DEVICES", 4), kMaxCards); }
size_t card_size() { return size_t(env_number("FAKEGPU_MEMORY_MB", 16 << 10)) << 20; }

cudaUUID_t card_uuid(int card) {
  cudaUUID_t uuid;
  for (int i = 0; i < 16; ++i) uuid.bytes[i] = char(16 * card + 17 * i + 10);
  return uuid;
}

std::string card_name(int card) {
  std::string name = "GPU";
  for (int i = 0; i < 16; ++i) {
    char digits[3];
    snprintf(digits, sizeof digits, "%02x", uint8_t(card_uuid(card).bytes[i]));
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) name += '-';
    name += digits;
  }
  return name;
}

std::vector<int> visible_cards() {
  std::vector<int> cards;
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(list);
    for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
      if (card_called(entry) < 0) break;
      cards.push_back(card_called(entry));
    }
  } else {
    for (int card = 0; card < card_count(); ++card) cards.push_back(card);
  }
  return cards;
}

std::vector<Holder> holders(int card) {
  std::vector<Holder> found;
  for (const Account& account : accounts())
    if (account.bytes[card]) found.push_back({account.pid, account.bytes[card]});
  return found;
}

size_t free_memory(int card) { return card_size() - std::min(card_size(), used_memory(card)); }

// It looks again after it has claimed, since another process may have claimed the same room.
bool claim_memory(int card, size_t size) {
  if (size > free_memory(card)) return false;
  change_account(card, size);
  if (used_memory(card) <= card_size()) return true;
  return return_memory(card, size), false;
}

void return_memory(int card, size_t size) { change_account(card, -ptrdiff_t(size)); }

}  // namespace fakegpu
