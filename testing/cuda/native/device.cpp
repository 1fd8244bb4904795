// libcudart's devices and kernel launches. There are four devices, with the properties of an H100.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <unordered_map>

#include "runtime.h"

namespace {

constexpr int DEVICES = 4, CLOCK_KHZ = 2'000'000;
thread_local int current = 0;
bool has_context[DEVICES];
auto& kernel_names = *new std::unordered_map<const void*, const char*>;

// What `kernel<<<...>>>()` leaves for the kernel's stub.
thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pending;

}  // namespace

int current_device() { return current; }

extern "C" {

bool stand_in_has_context(int device) { return has_context[device]; }

cudaError_t cudaGetDeviceCount(int* count) { return *count = DEVICES, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13020, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = 13020, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= DEVICES) return fail(cudaErrorInvalidDevice, __func__);
  has_context[current = device] = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  snprintf(text, length, "0000:%02d:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  *gpu = {"Stand-in for an H100"};
  gpu->major = 9;
  gpu->totalGlobalMem = 80ul << 30;
  gpu->l2CacheSize = 50 << 20;
  gpu->multiProcessorCount = 132;
  gpu->warpSize = 32;
  gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = 1024;
  gpu->maxThreadsDim[2] = 64;
  gpu->maxThreadsPerMultiProcessor = 2048;
  gpu->maxBlocksPerMultiProcessor = 32;
  gpu->maxGridSize[0] = 2147483647;
  gpu->maxGridSize[1] = gpu->maxGridSize[2] = 65535;
  gpu->regsPerBlock = gpu->regsPerMultiprocessor = 65536;
  gpu->sharedMemPerBlock = 48 << 10;
  gpu->sharedMemPerBlockOptin = 227 << 10;
  gpu->sharedMemPerMultiprocessor = 228 << 10;
  gpu->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp gpu;
  cudaGetDeviceProperties(&gpu, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = gpu.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = gpu.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = gpu.multiProcessorCount; break;
    case cudaDevAttrMaxGridDimX: *value = gpu.maxGridSize[0]; break;
    case cudaDevAttrWarpSize: *value = gpu.warpSize; break;
    case cudaDevAttrClockRate: *value = CLOCK_KHZ; break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = gpu.sharedMemPerBlock; break;
    default: *value = 1024;
  }
  return cudaSuccess;
}

const char* cudaGetErrorName(cudaError_t error) {
#define NAMED(name) \
  if (error == name) return #name
  NAMED(cudaErrorAssert);
  NAMED(cudaErrorCapturedEvent);
  NAMED(cudaErrorInvalidConfiguration);
  NAMED(cudaErrorInvalidValue);
  NAMED(cudaErrorNotSupported);
  NAMED(cudaErrorStreamCaptureImplicit);
  NAMED(cudaErrorStreamCaptureInvalidated);
  NAMED(cudaErrorStreamCaptureIsolation);
  NAMED(cudaErrorStreamCaptureUnjoined);
  NAMED(cudaErrorStreamCaptureUnsupported);
  return "another error";
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 4, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 4, cudaSuccess;
}

// A kernel does nothing, so one that no values follow is an error. torch.cuda._sleep's holds its stream up.
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
  const char* name = kernel_names.count(kernel) ? kernel_names.at(kernel) : "a kernel";
  if (!(grid.x && grid.y && grid.z && block.x) || grid.y > 65535 || grid.z > 65535)
    return fail(cudaErrorInvalidConfiguration, name);
  if (awaits_values) return enqueue(stream, nullptr);
  if (!strstr(name, "spin_kernel")) return fail(cudaErrorNotSupported, name);
  return enqueue(stream, [cycles = *static_cast<long*>(arguments[0])] { usleep(cycles * 1000 / CLOCK_KHZ); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

// What nvcc's generated code calls.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) { kernel_names[kernel] = name; }

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pending = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream;
  return cudaSuccess;
}

}  // extern "C"
