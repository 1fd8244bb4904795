// What the stand-ins offer each other and Python, beyond NVIDIA's own functions.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

using Work = std::function<void()>;

// Puts work on a stream, or into the graph that it is capturing. If it throws, the device is broken for good.
cudaError_t enqueue(cudaStream_t stream, Work work);
// Notes an error for cudaGetLastError, and spoils a capture that is under way.
cudaError_t fail(cudaError_t error, const char* what);
// Whether a capture forbids this thread to allocate, to wait and to query.
bool is_unsafe_now();
int current_device();

// True while one of torch's operations runs whose results will come from the CPU.
extern thread_local bool awaits_values;

extern "C" {
bool stand_in_is_device_memory(const void* address);
bool stand_in_is_capturing(cudaStream_t stream);
bool stand_in_has_context(int device);
void stand_in_break_device(const char* reason);
}
