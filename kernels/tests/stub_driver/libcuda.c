/* A libcuda.so.1 that runs nothing, and writes one line of JSON for each call.
 *
 * Like the real driver, it learns a kernel's parameters from the cubin, not from the launcher.
 */
#include <elf.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum { MOST_PARAMETERS = 64, SIZED_RECORD = 4, PARAMETER_RECORD = 0x17 };

struct CUfunc_st {
  char *name;
  int parameters, sizes[MOST_PARAMETERS];
};

static FILE *log_file;

void stub_log_to(const char *path) {
  if (log_file) fclose(log_file);
  log_file = path ? fopen(path, "w") : NULL;
}

static void put(const char *format, ...) {
  va_list values;
  va_start(values, format);
  if (log_file) vfprintf(log_file, format, values);
  va_end(values);
}

#define DONE (put("{\"call\": \"%s\"}\n", __func__), CUDA_SUCCESS)

/* A record has a format, a kind, and two bytes that are its value or the size of what follows. */
static void read_parameters(CUfunction function, const unsigned char *at, const unsigned char *end) {
  for (; at < end; at += 4 + (at[0] == SIZED_RECORD ? at[2] | at[3] << 8 : 0)) {
    if (at[1] != PARAMETER_RECORD) continue;
    function->sizes[at[8]] = (at[14] | at[15] << 8) >> 2;
    function->parameters++;
  }
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  const unsigned char *image = (const unsigned char *)module;
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
  const char *names = (const char *)image + sections[header->e_shstrndx].sh_offset;
  for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
    const char *title = names + section->sh_name;
    if (strncmp(title, ".nv.info.", 9) || strcmp(title + 9, name)) continue;
    *function = calloc(1, sizeof **function);
    (*function)->name = strdup(name);
    read_parameters(*function, image + section->sh_offset, image + section->sh_offset + section->sh_size);
    return DONE;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  put("{\"call\": \"%s\", \"kernel\": \"%s\", \"function\": %zu, \"stream\": %zu, ", __func__, function->name,
      (size_t)function, (size_t)config->hStream);
  put("\"grid\": [%u, %u, %u], ", config->gridDimX, config->gridDimY, config->gridDimZ);
  put("\"block\": [%u, %u, %u], \"parameters\": [", config->blockDimX, config->blockDimY, config->blockDimZ);
  for (int i = 0; i < function->parameters; i++) {
    if (function->sizes[i] != 8) return CUDA_ERROR_INVALID_VALUE;
    put(i ? ", %llu" : "%llu", *(unsigned long long *)parameters[i]);
  }
  put("]}\n");
  return CUDA_SUCCESS;
}

/* Triton keeps the image alive for as long as the module. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)image, DONE; }

CUresult cuModuleUnload(CUmodule module) { return DONE; }

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, DONE; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, DONE; }

/* As much shared memory as every GPU grants without being asked. No other attribute matters. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return *value = 48 * 1024, DONE;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, DONE;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "the stub refused", DONE; }
