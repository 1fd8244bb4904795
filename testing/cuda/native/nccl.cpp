// libnccl. An operation is work on its stream, which it holds up until the peers have come.
// Messages are files, each with a description that must match the receiver's own operation.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "runtime.h"

using std::string, std::to_string;

// As in nccl.h.
enum Result { SUCCESS = 0, CUDA_ERROR = 1, INVALID_ARGUMENT = 4 };
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum Operator { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };
struct UniqueId {
  char text[128];
};

namespace {

constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr int EVERYONE = -1;

struct Communicator {
  string name;
  int rank, size, splits = 0;
  std::vector<long> sent = std::vector<long>(size), received = sent;
  std::atomic<bool> is_aborted = false;
  cudaEvent_t last = nullptr;  // NCCL runs a communicator's operations in order, whatever their streams

  string path(int from, int to, long number) const {
    return std::filesystem::temp_directory_path() /
           (name + "-" + to_string(from) + "-" + to_string(to) + "-" + to_string(number));
  }

  void send(int peer, const string& description, const char* data, size_t bytes) {
    string target = path(rank, peer, sent[peer]++), draft = target + ".draft";
    (std::ofstream(draft, std::ios::binary) << description << '\n').write(data, bytes);
    std::filesystem::rename(draft, target);
  }

  string receive(int peer, const string& description, size_t bytes) {
    string source = path(peer, rank, received[peer]++), theirs, data(bytes, 0);
    for (int pause = 100; access(source.c_str(), F_OK); pause = std::min(2 * pause, 2000)) {
      if (is_aborted) return data;
      usleep(pause);
    }
    std::ifstream file(source, std::ios::binary);
    getline(file, theirs).read(data.data(), bytes);
    std::filesystem::remove(source);
    if (theirs != description)
      throw std::runtime_error("NCCL's ranks differ: " + description + " here, " + theirs + " on " + to_string(peer));
    return data;
  }

  // Each peer gets the bytes at `data + peer * stride`. Returns what all of them sent here, joined.
  string exchange(const string& description, const void* data, size_t bytes, size_t stride = 0) {
    for (int peer = 0; peer < size; peer++) send(peer, description, (const char*)data + peer * stride, bytes);
    string rows;
    for (int peer = 0; peer < size; peer++) rows += receive(peer, description, bytes);
    return rows;
  }
};

template <typename T>
void reduce_as(void* result, const string& rows, size_t count, int ranks, Operator op) {
  for (size_t at = 0; at < count; at++) {
    auto values = reinterpret_cast<const T*>(rows.data()) + at;
    T total = values[0];
    for (int rank = 1; rank < ranks; rank++) {
      T next = values[rank * count];
      total = op == PRODUCT   ? T(total * next)
              : op == MAXIMUM ? std::max(total, next)
              : op == MINIMUM ? std::min(total, next)
                              : T(total + next);
    }
    static_cast<T*>(result)[at] = op == AVERAGE ? T(total / T(ranks)) : total;
  }
}

constexpr decltype(&reduce_as<float>) REDUCE[] = {
    reduce_as<int8_t>,   reduce_as<uint8_t>,   reduce_as<int32_t>, reduce_as<uint32_t>, reduce_as<int64_t>,
    reduce_as<uint64_t>, reduce_as<c10::Half>, reduce_as<float>,   reduce_as<double>,   reduce_as<c10::BFloat16>};

struct Operation {
  Communicator* communicator;
  cudaStream_t stream;
  Work work;
  bool only_receives;
};
thread_local std::vector<Operation> group;
thread_local int group_depth = 0;

// The receives of a group go last, since none of its operations may wait for another.
Result launch_group() {
  std::vector<Operation> operations = std::move(group);
  std::stable_partition(operations.begin(), operations.end(), [](auto& each) { return !each.only_receives; });
  for (auto& [communicator, stream, work, _] : operations) {
    bool is_eager = !stand_in_is_capturing(stream);
    if (is_eager) cudaStreamWaitEvent(stream, communicator->last, 0);
    if (enqueue(stream, work)) return CUDA_ERROR;
    if (is_eager) cudaEventRecord(communicator->last, stream);
  }
  return SUCCESS;
}

Result launch(std::initializer_list<const void*> memory, size_t count, Operation operation) {
  for (const void* address : memory)
    if (count && !stand_in_is_device_memory(address)) return INVALID_ARGUMENT;
  group.push_back(operation);
  return group_depth ? SUCCESS : launch_group();
}

string describe(const string& name, size_t count, Type type, int detail = 0) {
  return name + "(" + to_string(count) + " of type " + to_string(type) + ", " + to_string(detail) + ")";
}

Result reduce(const char* name, const void* from, void* to, size_t count, Type type, Operator op, int root,
              bool scatters, Communicator* ranks, cudaStream_t stream) {
  if (op > AVERAGE) return INVALID_ARGUMENT;
  auto work = [=] {
    size_t bytes = count * SIZES[type];
    string rows = ranks->exchange(describe(name, count, type, op), from, bytes, scatters * bytes);
    if (root == EVERYONE || root == ranks->rank) REDUCE[type](to, rows, count, ranks->size, op);
  };
  return launch({from}, count, {ranks, stream, work});
}

Result gather(const char* name, const void* from, void* to, size_t count, Type type, int root, bool scatters,
              Communicator* ranks, cudaStream_t stream) {
  auto work = [=] {
    size_t bytes = count * SIZES[type];
    string rows = ranks->exchange(describe(name, count, type, root), from, bytes, scatters * bytes);
    if (root == EVERYONE || root == ranks->rank) memcpy(to, rows.data(), rows.size());
  };
  return launch({from}, count, {ranks, stream, work});
}

// Like NCCL's, it returns once all ranks have come.
Communicator* connect(const string& name, int rank, int size) {
  auto communicator = new Communicator{name, rank, size};
  cudaEventCreateWithFlags(&communicator->last, cudaEventDisableTiming);
  communicator->exchange("connect", "", 0);
  return communicator;
}

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) { return *version = NCCL_VERSION, SUCCESS; }
Result ncclCommCount(Communicator* ranks, int* size) { return *size = ranks->size, SUCCESS; }
Result ncclCommUserRank(Communicator* ranks, int* rank) { return *rank = ranks->rank, SUCCESS; }
Result ncclCommGetAsyncError(Communicator*, Result* error) { return *error = SUCCESS; }
Result ncclCommAbort(Communicator* ranks) { return ranks->is_aborted = true, SUCCESS; }
const char* ncclGetErrorString(Result) { return "the stand-in for NCCL refused"; }
const char* ncclGetLastError(Communicator*) { return ""; }

Result ncclGetUniqueId(UniqueId* id) {
  unsigned long random;
  getrandom(&random, sizeof random, 0);
  *id = {};
  snprintf(id->text, sizeof id->text, "nccl-%lx", random);
  return SUCCESS;
}

Result ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported, __func__), CUDA_ERROR;
  return *made = connect(id.text, rank, size), SUCCESS;
}

Result ncclCommSplit(Communicator* parent, int colour, int key, Communicator** made) {
  string name = parent->name + "." + to_string(parent->splits++);
  int ours[] = {colour, key}, rank = 0, size = 0;
  string rows = Communicator{name, parent->rank, parent->size}.exchange("split", ours, sizeof ours);
  for (int peer = 0; peer < parent->size; peer++) {
    auto theirs = reinterpret_cast<const int*>(rows.data()) + 2 * peer;
    size += theirs[0] == colour;
    rank += theirs[0] == colour && std::pair(theirs[1], peer) < std::pair(key, parent->rank);
  }
  *made = colour < 0 ? nullptr : connect(name + "." + to_string(colour), rank, size);
  return SUCCESS;
}

Result ncclGroupStart() { return group_depth++, SUCCESS; }
Result ncclGroupEnd() { return --group_depth ? SUCCESS : launch_group(); }

Result ncclAllReduce(const void* from, void* to, size_t count, Type type, Operator op, Communicator* ranks,
                     cudaStream_t stream) {
  return reduce(__func__, from, to, count, type, op, EVERYONE, false, ranks, stream);
}

Result ncclReduce(const void* from, void* to, size_t count, Type type, Operator op, int root, Communicator* ranks,
                  cudaStream_t stream) {
  return reduce(__func__, from, to, count, type, op, root, false, ranks, stream);
}

Result ncclReduceScatter(const void* from, void* to, size_t count, Type type, Operator op, Communicator* ranks,
                         cudaStream_t stream) {
  return reduce(__func__, from, to, count, type, op, EVERYONE, true, ranks, stream);
}

Result ncclAllGather(const void* from, void* to, size_t count, Type type, Communicator* ranks, cudaStream_t stream) {
  return gather(__func__, from, to, count, type, EVERYONE, false, ranks, stream);
}

Result ncclGather(const void* from, void* to, size_t count, Type type, int root, Communicator* ranks,
                  cudaStream_t stream) {
  return gather(__func__, from, to, count, type, root, false, ranks, stream);
}

Result ncclAlltoAll(const void* from, void* to, size_t count, Type type, Communicator* ranks, cudaStream_t stream) {
  return gather(__func__, from, to, count, type, EVERYONE, true, ranks, stream);
}

Result ncclBroadcast(const void* from, void* to, size_t count, Type type, int root, Communicator* ranks,
                     cudaStream_t stream) {
  auto work = [=] {
    size_t bytes = count * SIZES[type];
    string rows = ranks->exchange(describe("ncclBroadcast", count, type, root), root == ranks->rank ? from : to, bytes);
    memcpy(to, rows.data() + root * bytes, bytes);
  };
  return launch({to}, count, {ranks, stream, work});
}

Result ncclBcast(void* data, size_t count, Type type, int root, Communicator* ranks, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, ranks, stream);
}

// Unlike NCCL's, it does not wait for the receiver.
Result ncclSend(const char* from, size_t count, Type type, int peer, Communicator* ranks, cudaStream_t stream) {
  auto work = [=] { ranks->send(peer, describe("ncclSend", count, type), from, count * SIZES[type]); };
  return launch({from}, count, {ranks, stream, work});
}

Result ncclRecv(void* to, size_t count, Type type, int peer, Communicator* ranks, cudaStream_t stream) {
  auto work = [=] {
    string data = ranks->receive(peer, describe("ncclSend", count, type), count * SIZES[type]);
    memcpy(to, data.data(), data.size());
  };
  return launch({to}, count, {ranks, stream, work, true});
}

// These take settings as one more argument, which a C function is free to ignore.
#define WITH_SETTINGS(name) Result name##Config() __attribute__((alias(#name)))
WITH_SETTINGS(ncclCommInitRank);
WITH_SETTINGS(ncclAllReduce);
WITH_SETTINGS(ncclReduce);
WITH_SETTINGS(ncclReduceScatter);
WITH_SETTINGS(ncclAllGather);
WITH_SETTINGS(ncclGather);
WITH_SETTINGS(ncclAlltoAll);
WITH_SETTINGS(ncclBroadcast);

}  // extern "C"
