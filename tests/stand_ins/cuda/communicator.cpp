#include "communicator.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>

using pretend::Step;
using std::filesystem::exists;
using std::to_string;

namespace {

void post(const std::string& path, const std::string& message) {
  std::ofstream(path + ".draft", std::ios::binary) << message;
  std::filesystem::rename(path + ".draft", path);
}

std::string collect(const std::string& path) {
  std::ostringstream message;
  message << std::ifstream(path, std::ios::binary).rdbuf();
  std::filesystem::remove(path);
  return message.str();
}

}  // namespace

// Each end counts for itself, since one rank may be both.
std::string ncclComm::next_path(Counts& counts, const char* lane, int from, int to) {
  std::string route = std::string(lane) + "-" + to_string(from) + "-" + to_string(to);
  return std::string(getenv("PRETEND_DIR")) + "/" + id + "-" + route + "-" +
         to_string(counts[route]++);
}

Step ncclComm::exchange(std::function<std::string(int)> offer, std::function<void(Parts&)> take) {
  Parts outgoing, incoming;
  for (int peer = 0; peer < size; peer++) {
    outgoing.push_back(next_path(sent, "all", rank, peer));
    incoming.push_back(next_path(received, "all", peer, rank));
  }
  return [=, this, posted = false]() mutable {
    if (aborted) return true;
    if (!std::exchange(posted, true)) {
      for (int peer = 0; peer < size; peer++) post(outgoing[peer], offer(peer));
    }
    for (auto& path : incoming) {
      if (!exists(path)) return false;
    }
    Parts parts;
    for (auto& path : incoming) parts.push_back(collect(path));
    take(parts);
    return true;
  };
}

Step ncclComm::send(int peer, const void* data, size_t bytes) {
  return [=, this, path = next_path(sent, "one", rank, peer), posted = false]() mutable {
    if (!std::exchange(posted, true)) post(path, {static_cast<const char*>(data), bytes});
    return aborted || !exists(path);
  };
}

Step ncclComm::receive(int peer, void* data, size_t bytes) {
  return [=, this, path = next_path(received, "one", peer, rank)] {
    if (!exists(path)) return aborted.load();
    collect(path).copy(static_cast<char*>(data), bytes);
    return true;
  };
}

ncclComm::Parts ncclComm::gather(const std::string& own) {
  Parts all;
  Step step = exchange([&](int) { return own; }, [&](Parts& parts) { all = parts; });
  while (!step()) usleep(1000);
  return all;
}
