// libcudart's streams, events and graphs. A stream is a thread, so the host runs ahead and streams overlap.
// The rules of capture follow the CUDA Programming Guide. One capture runs at a time.
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime.h"

extern "C" __attribute__((weak)) int Py_IsInitialized();
extern "C" __attribute__((weak)) int PyGILState_Check();
extern "C" __attribute__((weak)) void* PyEval_SaveThread();
extern "C" __attribute__((weak)) void PyEval_RestoreThread(void*);

using Lock = std::unique_lock<std::mutex>;
using Time = std::chrono::steady_clock;
using Counts = std::map<cudaStream_t, long>;  // how much of each stream's captured work comes before a point

struct CUstream_st {
  int device, priority;
  std::deque<Work> queue;
  std::condition_variable has_work;
  long queued = 0, done = 0;
  bool is_capturing = false;
  Counts follows;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  long position = 0, capture = 0;
  Counts follows;
  std::shared_ptr<Time::time_point> reached;
  bool is_timed;
};

struct CUgraph_st {
  std::vector<Work> works;  // in the order of capture, which every dependency agrees with
};

namespace {

struct Capture {
  long id;
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_spoiled = false;
  cudaGraph_t graph = new CUgraph_st;
};

// Never destroyed, since the streams' threads outlive main().
auto& guard = *new std::mutex;
auto& progress = *new std::condition_variable;
auto& streams = *new std::vector<cudaStream_t>;
auto& default_streams = *new std::map<int, cudaStream_t>;
Capture* capture = nullptr;
long captures = 0;
cudaError_t device_error = cudaSuccess;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local bool is_stream_thread = false;

cudaStream_t new_stream(int priority) {
  streams.push_back(new CUstream_st{current_device(), priority});
  return streams.back();
}

bool is_default(cudaStream_t handle) { return handle <= cudaStreamPerThread; }

cudaStream_t resolve(cudaStream_t handle) {
  if (!is_default(handle)) return handle;
  auto& stream = default_streams[current_device()];
  return stream ? stream : stream = new_stream(0);
}

void serve(cudaStream_t stream) {
  is_stream_thread = true;
  for (Lock lock(guard);; progress.notify_all()) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    try {
      if (!device_error) work();
    } catch (const std::exception& error) {
      stand_in_break_device(error.what());
    }
    work = nullptr;
    lock.lock();
    stream->done++;
  }
}

void push(cudaStream_t stream, Work work) {
  if (!stream->queued++) std::thread(serve, stream).detach();
  stream->queue.push_back(std::move(work));
  stream->has_work.notify_one();
}

void wait_until(cudaStream_t stream, long position) {
  Lock lock(guard);
  progress.wait(lock, [&] { return stream->done >= position || device_error; });
}

// Some work is Python's, and needs the GIL. That work may collect garbage, and so come here itself.
cudaError_t host_waits(Lock& lock, const Counts& positions) {
  lock.unlock();
  if (is_stream_thread) return cudaSuccess;
  void* python = Py_IsInitialized && Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  for (auto [stream, position] : positions) wait_until(stream, position);
  if (python) PyEval_RestoreThread(python);
  return device_error ? last_error = device_error : cudaSuccess;
}

}  // namespace

cudaError_t fail(cudaError_t error, const char* what) {
  fprintf(stderr, "CUDA stand-in: %s: %s\n", what, cudaGetErrorName(error));
  if (capture) capture->is_spoiled = true;
  return last_error = error;
}

bool is_unsafe_now() {
  if (!capture || thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture->thread == std::this_thread::get_id()) return capture->mode != cudaStreamCaptureModeRelaxed;
  return thread_mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal;
}

cudaError_t enqueue(cudaStream_t handle, Work work) {
  Lock lock(guard);
  cudaStream_t stream = resolve(handle);
  if (!stream->is_capturing) {
    if (work) push(stream, std::move(work));
    return cudaSuccess;
  }
  if (capture->is_spoiled) return last_error = cudaErrorStreamCaptureInvalidated;
  stream->follows[stream]++;
  if (work) capture->graph->works.push_back(std::move(work));
  return cudaSuccess;
}

extern "C" {

void stand_in_break_device(const char* reason) {
  fprintf(stderr, "CUDA stand-in: the device has failed: %s\n", reason);
  Lock lock(guard);
  device_error = cudaErrorAssert;
  progress.notify_all();
}

bool stand_in_is_capturing(cudaStream_t stream) { return !is_default(stream) && stream->is_capturing; }

int stand_in_device_of(cudaStream_t stream) { return is_default(stream) ? current_device() : stream->device; }

// Before the process ends, and takes away the libraries that queued work needs.
void stand_in_drain(int seconds) {
  Lock lock(guard);
  progress.wait_for(lock, std::chrono::seconds(seconds), [] {
    for (cudaStream_t stream : streams)
      if (stream->done < stream->queued) return false;
    return true;
  });
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  Lock lock(guard);
  *stream = new_stream(priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = is_default(stream) ? 0 : stream->priority;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data, unsigned) {
  return enqueue(stream, [=] { function(stream, cudaSuccess, data); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock(guard);
  cudaStream_t stream = resolve(handle);
  if (stream->is_capturing) return fail(cudaErrorStreamCaptureUnsupported, __func__);
  return stream->done < stream->queued ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock(guard);
  cudaStream_t stream = resolve(handle);
  if (stream->is_capturing || is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
  return host_waits(lock, {{stream, stream->queued}});
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock(guard);
  if (capture) return fail(cudaErrorStreamCaptureUnsupported, __func__);
  Counts positions;
  for (cudaStream_t stream : streams)
    if (stream->device == current_device()) positions[stream] = stream->queued;
  return host_waits(lock, positions);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st;
  (*event)->is_timed = !(flags & cudaEventDisableTiming);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  Lock lock(guard);
  cudaStream_t stream = resolve(handle);
  if (event->is_timed && !stream->is_capturing) {
    auto reached = event->reached = std::make_shared<Time::time_point>();
    push(stream, [=] { *reached = Time::now(); });
  }
  event->stream = stream;
  event->position = stream->queued;
  event->capture = stream->is_capturing ? capture->id : 0;
  event->follows = stream->follows;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock(guard);
  if (event->capture) return fail(cudaErrorCapturedEvent, __func__);
  if (is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
  return event->stream && event->stream->done < event->position ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (cudaError_t state = cudaEventQuery(event); state != cudaErrorNotReady) return state;
  Lock lock(guard);
  return host_waits(lock, {{event->stream, event->position}});
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) || cudaEventQuery(end)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock lock(guard);
  cudaStream_t stream = resolve(handle);
  if (!event->stream) return cudaSuccess;
  if (!event->capture) {
    if (stream->is_capturing) return fail(cudaErrorStreamCaptureIsolation, "a wait for work outside the capture");
    if (event->stream->done < event->position)
      push(stream, [other = event->stream, position = event->position] { wait_until(other, position); });
    return cudaSuccess;
  }
  if (!capture || event->capture != capture->id) return fail(cudaErrorInvalidValue, "a wait for a graph's event");
  if (is_default(handle)) return fail(cudaErrorStreamCaptureImplicit, "the default stream joins a capture");
  stream->is_capturing = true;
  for (auto [other, count] : event->follows) stream->follows[other] = std::max(stream->follows[other], count);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock(guard);
  if (capture || is_default(stream)) return fail(cudaErrorStreamCaptureUnsupported, __func__);
  capture = new Capture{++captures, stream, mode};
  stream->is_capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Lock lock(guard);
  if (!capture) return fail(cudaErrorIllegalState, __func__);
  Capture ended = *capture;
  capture = nullptr;
  bool is_joined = true;
  Counts joined = ended.origin->follows;
  for (cudaStream_t stream : streams) {
    is_joined &= stream->follows[stream] <= joined[stream];
    stream->is_capturing = false;
    stream->follows.clear();
  }
  *graph = nullptr;
  if (ended.is_spoiled) return fail(cudaErrorStreamCaptureInvalidated, __func__);
  if (!is_joined) return fail(cudaErrorStreamCaptureUnjoined, __func__);
  *graph = ended.graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock(guard);
  *status = !stand_in_is_capturing(stream) ? cudaStreamCaptureStatusNone
            : capture->is_spoiled          ? cudaStreamCaptureStatusInvalidated
                                           : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  cudaStreamIsCapturing(stream, status);
  if (id) *id = *status ? capture->id : 0;
  if (graph) *graph = *status ? capture->graph : nullptr;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->works.size();
  return cudaSuccess;
}

// No graph is ever freed, so one can stand for its executable form.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return enqueue(stream, [graph = reinterpret_cast<cudaGraph_t>(executable)] {
    for (const Work& work : graph->works) work();
  });
}

}  // extern "C"
