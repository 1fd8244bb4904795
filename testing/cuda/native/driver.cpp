// libcuda, for Triton's launcher. It runs nothing, and can write one line of JSON for each call.
// Like the real driver, it learns a kernel's parameters from the cubin, not from the launcher.
#include <cuda.h>
#include <elf.h>

#include <cstdio>
#include <cstring>
#include <string>

#include "runtime.h"

constexpr int MOST_PARAMETERS = 64, SIZED_RECORD = 4, PARAMETER_RECORD = 0x17;

struct CUfunc_st {
  std::string name;
  int device, parameters, sizes[MOST_PARAMETERS];
};

namespace {

FILE* log_file;

CUresult logged(const char* call) {
  if (log_file) fprintf(log_file, "{\"call\": \"%s\"}\n", call);
  return CUDA_SUCCESS;
}

void log_launch(const CUlaunchConfig& config, CUfunction function, void** parameters) {
  fprintf(log_file, "{\"call\": \"cuLaunchKernelEx\", \"kernel\": \"%s\", \"function\": %zu, \"stream\": %zu, ",
          function->name.c_str(), (size_t)function, (size_t)config.hStream);
  fprintf(log_file, "\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"parameters\": [", config.gridDimX,
          config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ);
  for (int index = 0; index < function->parameters; index++)
    fprintf(log_file, index ? ", %llu" : "%llu", *static_cast<unsigned long long*>(parameters[index]));
  fprintf(log_file, "]}\n");
}

// A record has a format, a kind, and two bytes that are its value or the size of what follows.
void read_parameters(CUfunction function, const unsigned char* at, const unsigned char* end) {
  for (; at < end; at += 4 + (at[0] == SIZED_RECORD ? at[2] | at[3] << 8 : 0)) {
    if (at[1] != PARAMETER_RECORD) continue;
    function->sizes[at[8]] = (at[14] | at[15] << 8) >> 2;
    function->parameters++;
  }
}

}  // namespace

extern "C" {

int stand_in_device_of(cudaStream_t stream);

void stand_in_log_to(const char* path) {
  if (log_file) fclose(log_file);
  log_file = path ? fopen(path, "w") : nullptr;
}

// Triton keeps the image alive for as long as the module.
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = (CUmodule)image, logged(__func__); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto image = reinterpret_cast<const unsigned char*>(module);
  auto header = reinterpret_cast<const Elf64_Ehdr*>(image);
  auto sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  auto titles = reinterpret_cast<const char*>(image + sections[header->e_shstrndx].sh_offset);
  for (auto section = sections; section < sections + header->e_shnum; section++) {
    if (titles + section->sh_name != std::string(".nv.info.") + name) continue;
    *function = new CUfunc_st{name, current_device()};
    read_parameters(*function, image + section->sh_offset, image + section->sh_offset + section->sh_size);
    return logged(__func__);
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  if (function->device != current_device() || function->device != stand_in_device_of(config->hStream))
    return CUDA_ERROR_INVALID_HANDLE;
  for (int index = 0; index < function->parameters; index++)
    if (function->sizes[index] != 8) return CUDA_ERROR_INVALID_VALUE;  // all of gradkit's are int64
  if (log_file) log_launch(*config, function, parameters);
  return static_cast<CUresult>(enqueue(config->hStream, nullptr));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)1, logged(__func__); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, logged(__func__); }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "the stand-in refused", logged(__func__); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0, *is_active = stand_in_has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device);
  return logged(__func__);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return logged(__func__);
}

}  // extern "C"
