// What orders the work of streams, and what does not.
#include "scenarios.cuh"
#include <atomic>
#include <cuda/stream>
#include <mutex>
#include <thread>

using Ints = std::vector<int>;

__global__ void fill(int *out, int value, int step = 1) { out[threadIdx.x * step] = value; }
__global__ void add(int *out, const int *in) { out[threadIdx.x] += in[threadIdx.x]; }
__global__ void count(int *counter) { atomicAdd(counter, 1); }
__global__ void restart(int *counter) { *counter = 0, atomicAdd(counter, 1); }
__global__ void count_and_fill(int *counter, int *out) { out[threadIdx.x] = atomicAdd(counter, 1) > 0; }
__global__ void fill_late(int *out, int value) {
    cudaTriggerProgrammaticLaunchCompletion();
    out[threadIdx.x] = value;
}
__global__ void add_later(int *out, const int *in) {
    cudaGridDependencySynchronize();
    out[threadIdx.x] += in[threadIdx.x];
}

struct Setup {
    int *a = upload(Ints(64, 1)), *b = upload(Ints(64, 1));
    cudaStream_t one, other;
    cudaEvent_t event;
    Setup(unsigned flags = 0) {
        cudaStreamCreateWithFlags(&one, flags), cudaStreamCreateWithFlags(&other, flags), cudaEventCreate(&event);
    }
    void expect(int value) {
        cudaDeviceSynchronize();
        EXPECT(download(b, 64) == Ints(64, value));
    }
};

SCENARIO(event) {
    Setup s;
    if (faulty) cudaEventRecord(s.event, s.one);
    fill<<<1, 64, 0, s.one>>>(s.a, 5); // event first
    if (!faulty) cudaEventRecord(s.event, s.one);
    cudaStreamWaitEvent(s.other, s.event);
    add<<<1, 64, 0, s.other>>>(s.b, s.a); // event second
    s.expect(6);
}

SCENARIO(host_wait) {
    Setup s;
    add<<<1, 64, 0, s.one>>>(s.b, s.a); // host_wait first
    cudaStreamSynchronize(faulty ? s.other : s.one);
    cudaMemsetAsync(s.a, 0, 256, s.other); // host_wait second
    s.expect(2);
}

SCENARIO(default_stream) {
    Setup s(faulty ? cudaStreamNonBlocking : 0);
    cudaMemset(s.b, 0, 256); // default_stream first
    add<<<1, 64, 0, s.one>>>(s.b, s.a); // default_stream second
    s.expect(1);
}

SCENARIO(interleaved) {
    Setup s;
    fill<<<1, 32, 0, s.one>>>(s.b, 7, 2); // interleaved first
    fill<<<1, 32, 0, s.other>>>(s.b + (faulty ? 0 : 1), 7, 2); // interleaved second
    s.expect(7);
}

SCENARIO(atomics) {
    Setup s;
    count<<<4, 64, 0, s.one>>>(s.a); // atomics first
    count<<<1, 64, 0, s.other>>>(s.a + 1), count<<<1, 64, 0, s.other>>>(s.a + (faulty ? 1 : 0));
    add<<<1, 1, 0, s.other>>>(s.b, s.a + (faulty ? 0 : 2)); // atomics second
    EXPECT(download(s.a, 1)[0] == 321);
}

SCENARIO(plain_and_atomic) {
    Setup s;
    count<<<1, 1, 0, s.one>>>(s.a); // plain_and_atomic first
    restart<<<1, 1, 0, faulty ? s.other : s.one>>>(s.a); // plain_and_atomic second
    s.expect(1);
}

// A counter that nobody acquires is no reason to think that they synchronise.
SCENARIO(counter) {
    Setup s;
    count_and_fill<<<1, 32, 0, s.one>>>(s.a, s.b); // counter first
    count_and_fill<<<1, 32, 0, s.other>>>(s.a, s.b + (faulty ? 0 : 32)); // counter second
    s.expect(1);
}

SCENARIO(pool_freed_by_host) {
    Setup s;
    int *scratch;
    cudaMallocAsync(&scratch, 256, s.one);
    fill<<<1, 64, 0, s.one>>>(scratch, 2); // pool_freed_by_host first
    if (!faulty) cudaStreamSynchronize(s.one);
    cudaFree(scratch); // pool_freed_by_host second
    s.expect(1);
}

SCENARIO(pinned) {
    Setup s;
    int *staging;
    cudaMallocHost(&staging, 256);
    cudaMemcpyAsync(staging, s.a, 256, cudaMemcpyDeviceToHost, s.one); // pinned first
    add<<<1, 64, 0, faulty ? s.other : s.one>>>(s.b, staging); // pinned second
    s.expect(2);
}

SCENARIO(pool) {
    Setup s;
    int *scratch;
    cudaMallocAsync(&scratch, 256, s.one);
    fill<<<1, 64, 0, s.one>>>(scratch, 2); // pool first
    if (!faulty) add<<<1, 64, 0, s.one>>>(s.b, scratch);
    cudaFreeAsync(scratch, faulty ? s.other : s.one); // pool second
    s.expect(3);
}

SCENARIO(captured) {
    Setup s;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamBeginCapture(s.one, cudaStreamCaptureModeGlobal);
    if (faulty) cudaEventRecord(s.event, s.one);
    fill<<<1, 64, 0, s.one>>>(s.a, 5); // captured first
    if (!faulty) cudaEventRecord(s.event, s.one);
    cudaStreamWaitEvent(s.other, s.event);
    add<<<1, 64, 0, s.other>>>(s.b, s.a); // captured second
    cudaEventRecord(s.event, s.other), cudaStreamWaitEvent(s.one, s.event);
    OK(cudaStreamEndCapture(s.one, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    s.expect(1);
    cudaGraphLaunch(executable, s.one), cudaGraphLaunch(executable, s.other);
    s.expect(11);
}

SCENARIO(constructed) {
    Setup s;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaGraphNode_t clear, sum;
    void *arguments[] = {&s.b, &s.a};
    cudaKernelNodeParams launch = {(void *)add, 1, 64, 0, arguments};
    cudaMemsetParams threes = {s.a, 0, 3, 4, 64, 1};
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddKernelNode(&sum, graph, nullptr, 0, &launch)); // constructed first
    OK(cudaGraphAddMemsetNode(&clear, graph, nullptr, 0, &threes)); // constructed second
    if (!faulty) OK(cudaGraphAddDependencies(graph, &clear, &sum, nullptr, 1));
    OK(cudaGraphInstantiate(&executable, graph));
    cudaGraphLaunch(executable, s.one);
    s.expect(4);
    threes.value = 10;
    OK(cudaGraphExecMemsetNodeSetParams(executable, clear, &threes));
    cudaGraphLaunch(executable, s.one);
    s.expect(14);
}

SCENARIO(early_start) {
    Setup s;
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {1, 64, 0, s.one, &early, 1};
    fill_late<<<1, 64, 0, s.one>>>(s.a, 5); // early_start first
    cudaLaunchKernelEx(&config, faulty ? add : add_later, s.b, s.a); // early_start second
    s.expect(6);
}

SCENARIO(early_in_graph) {
    Setup s;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {1, 64, 0, s.one, &early, 1};
    cudaStreamBeginCapture(s.one, cudaStreamCaptureModeGlobal);
    fill_late<<<1, 64, 0, s.one>>>(s.a, 5); // early_in_graph first
    cudaLaunchKernelEx(&config, faulty ? add : add_later, s.b, s.a); // early_in_graph second
    OK(cudaStreamEndCapture(s.one, &graph)), OK(cudaGraphInstantiate(&executable, graph));
    cudaGraphLaunch(executable, s.one);
    s.expect(6);
}

SCENARIO(per_thread) {
    Setup s;
    cudaStream_t own = faulty ? cudaStreamPerThread : cudaStreamLegacy;
    std::thread first([&] { fill<<<1, 64, 0, own>>>(s.a, 5); }); // per_thread first
    first.join();
    add<<<1, 64, 0, own>>>(s.b, s.a); // per_thread second
    s.expect(6);
}

// The callback waits for a lock that its caller holds, and the copy behind it has been staged.
SCENARIO(callback) {
    static std::mutex gate;
    static int *staging;
    Setup s;
    Ints source(64, 20);
    cudaMallocHost(&staging, 256);
    gate.lock();
    OK(cudaLaunchHostFunc(s.one, [](void *) { std::lock_guard<std::mutex> held(gate); std::fill_n(staging, 64, 4); }, nullptr));
    add<<<1, 64, 0, s.one>>>(s.b, staging);
    OK(cudaMemcpyAsync(s.a, source.data(), 256, cudaMemcpyHostToDevice, s.one));
    add<<<1, 64, 0, s.one>>>(s.b, s.a);
    source.assign(64, 0);
    EXPECT(cudaStreamQuery(s.one) == cudaErrorNotReady);
    OK(cudaStreamSynchronize(s.other));
    gate.unlock();
    s.expect(25);
}

// The second callback waits for the host, which waits for what is behind the first one only.
SCENARIO(two_callbacks) {
    static std::atomic<int> stage;
    Setup s(cudaStreamNonBlocking);
    cudaDeviceSynchronize();
    cudaLaunchHostFunc(s.one, [](void *) { while (stage < 1) std::this_thread::yield(); }, nullptr);
    cudaLaunchHostFunc(s.other, [](void *) { while (stage < 2) std::this_thread::yield(); }, nullptr);
    add<<<1, 64, 0, s.one>>>(s.b, s.a);
    stage = 1;
    OK(cudaStreamSynchronize(s.one));
    stage = 2;
    s.expect(2);
}

SCENARIO(waiting_callback) {
    auto wait = [](void *) { EXPECT(cudaDeviceSynchronize() == cudaErrorNotPermitted); };
    cudaLaunchHostFunc(0, wait, nullptr); // waiting_callback
}

SCENARIO(libcudacxx) {
    Setup s;
    fill<<<1, 64, 0, s.one>>>(s.a, 5);
    cuda::stream_ref(s.one).sync();
    add<<<1, 64, 0, s.other>>>(s.b, s.a);
    s.expect(6);
}

SCENARIO(at_exit) {
    static Setup s;
    add<<<1, 64>>>(s.b, s.a);
    atexit([] { add<<<1, 64>>>(s.b, s.a), s.expect(3); });
}

SCENARIO(threads) {
    std::vector<std::thread> all;
    for (int number = 0; number < 8; number++)
        all.emplace_back([] {
            Setup s(cudaStreamNonBlocking);
            for (int turn = 0; turn < 20; turn++) add<<<1, 64, 0, s.one>>>(s.b, s.a);
            s.expect(21);
            OK(cudaFree(s.a));
        });
    for (auto &thread : all) thread.join();
}

SCENARIO(timing) {
    Setup s;
    cudaEvent_t end;
    float milliseconds;
    cudaEventCreate(&end), cudaEventRecord(s.event);
    for (int turn = 0; turn < 100; turn++) {
        if (turn == 50) cudaMemset(s.a, 0, 256);
        cudaMemset(s.b, 0, 256);
        add<<<1, 64>>>(s.b, s.a);
        s.expect(turn < 50);
    }
    cudaEventRecord(end), cudaEventSynchronize(end);
    for (int turn = 0; turn < 2; turn++) OK(cudaEventElapsedTime(&milliseconds, s.event, end));
    EXPECT(milliseconds > 0 && milliseconds < 1e4);
}
