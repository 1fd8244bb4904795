// libcudart's memory. Device memory and pinned memory are pages of this process.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "runtime.h"

thread_local bool awaits_values = false;

namespace {

// New memory up to this size is filled with NaN, so that a read before the first write shows. Larger blocks
// stay untouched, and take no memory.
constexpr size_t MOST_POISONED = 32 << 20;

class Blocks {
 public:
  void add(void* start, size_t size) {
    std::lock_guard lock(guard_);
    sizes_[static_cast<char*>(start)] = size;
  }

  // Returns the block's size, or 0 if none starts there.
  size_t remove(void* start) {
    std::lock_guard lock(guard_);
    auto found = sizes_.extract(static_cast<char*>(start));
    return found ? found.mapped() : 0;
  }

  bool contains(const void* address) {
    std::lock_guard lock(guard_);
    auto next = sizes_.upper_bound((char*)address);
    return next != sizes_.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }

  size_t bytes() {
    std::lock_guard lock(guard_);
    size_t total = 0;
    for (auto [start, size] : sizes_) total += size;
    return total;
  }

 private:
  std::mutex guard_;
  std::map<char*, size_t> sizes_;
};

auto& on_device = *new Blocks;
auto& pinned = *new Blocks;

cudaError_t allocate(Blocks& blocks, void** address, size_t size) {
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported, "an allocation");
  cudaSetDevice(current_device());
  size = std::max<size_t>(size, 1);
  *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation, "an allocation");
  if (size <= MOST_POISONED) memset(*address, 0xFF, size);
  blocks.add(*address, size);
  return cudaSuccess;
}

cudaError_t release(Blocks& blocks, void* address) {
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported, "freeing memory");
  if (!address) return cudaSuccess;
  cudaDeviceSynchronize();
  munmap(address, blocks.remove(address));
  return cudaSuccess;
}

}  // namespace

extern "C" {

bool stand_in_is_device_memory(const void* address) { return on_device.contains(address); }
size_t stand_in_pinned_bytes() { return pinned.bytes(); }

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(on_device, address, size); }
cudaError_t cudaFree(void* address) { return release(on_device, address); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(pinned, address, size); }
cudaError_t cudaMallocHost(void** address, size_t size) { return allocate(pinned, address, size); }
cudaError_t cudaFreeHost(void* address) { return release(pinned, address); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
  if (!size) return fail(cudaErrorInvalidValue, __func__);
  if (pinned.contains(address)) return fail(cudaErrorHostMemoryAlreadyRegistered, __func__);
  pinned.add(address, size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
  return pinned.remove(address) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered, __func__);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, current_device());
  *total = properties.totalGlobalMem;
  *free = *total - std::min(*total, on_device.bytes());
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->type = on_device.contains(address) ? cudaMemoryTypeDevice
                     : pinned.contains(address)  ? cudaMemoryTypeHost
                                                 : cudaMemoryTypeUnregistered;
  attributes->device = current_device();
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

// As on a GPU, pageable memory is read before the call returns, and a copy to it makes the host wait.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  auto is_pageable = [](const void* address) { return !on_device.contains(address) && !pinned.contains(address); };
  if (!size || (awaits_values && on_device.contains(to))) return enqueue(stream, nullptr);
  if (stand_in_is_capturing(stream) && (is_pageable(from) || is_pageable(to)))
    return fail(cudaErrorStreamCaptureUnsupported, "a copy with pageable memory");
  if (is_pageable(from))
    return enqueue(stream, [=, staged = std::string((const char*)from, size)] { memcpy(to, staged.data(), size); });
  cudaError_t error = enqueue(stream, [=] { memmove(to, from, size); });
  return !error && is_pageable(to) ? cudaStreamSynchronize(stream) : error;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return enqueue(stream, awaits_values ? Work() : [=] { memset(to, value, size); });
}

}  // extern "C"
