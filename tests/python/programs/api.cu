// The results and error codes that the runtime API's manual gives.
#include "scenarios.cuh"

#define FAILS(call, name) (EXPECT((call) == cudaError##name), EXPECT(cudaGetLastError() == cudaError##name))

using Ints = std::vector<int>;

__device__ int table[4];
__global__ void empty() {}
__global__ void __launch_bounds__(64) bounded() {}
__global__ void __cluster_dims__(2) paired() {}
__global__ void add(int *out, int value) { *out += value; }
__global__ void staged(int *out) {
    __shared__ int stage[1000];
    stage[threadIdx.x] = 1;
    __syncthreads();
    *out = stage[1];
}
__global__ void hungry(float *x) {
    float held[100];
    for (int at = 0; at < 100; at++) held[at] = ((volatile float *)x)[at];
    for (int at = 0; at < 100; at++) ((volatile float *)x)[at] = held[99 - at];
}

template <class Kernel> cudaError_t launch(Kernel kernel, dim3 grid, dim3 block, unsigned cluster = 0) {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {cluster, 1, 1};
    cudaLaunchConfig_t config = {grid, block, 0, 0, &attribute, cluster != 0};
    return cudaLaunchKernelEx(&config, kernel);
}

SCENARIO(last_error) {
    int count;
    cudaSetDevice(99);
    OK(cudaGetDeviceCount(&count));
    EXPECT(count == 1);
    FAILS(cudaPeekAtLastError(), InvalidDevice);
    OK(cudaGetLastError());
    add<<<1, 1>>>(nullptr, 1);
    for (int turn = 0; turn < 2; turn++) FAILS(cudaDeviceSynchronize(), IllegalAddress);
    void *memory;
    FAILS(cudaMalloc(&memory, 4), IllegalAddress);
    OK(cudaDeviceReset());
}

SCENARIO(memory) {
    char *device, *pinned, *managed, host[64];
    cudaPointerAttributes about;
    size_t before, after, total;
    OK(cudaMemGetInfo(&before, &total));
    OK(cudaMalloc(&device, 256)), OK(cudaMallocHost(&pinned, 256)), OK(cudaMallocManaged(&managed, 256));
    OK(cudaMemGetInfo(&after, &total));
    EXPECT(after < before && (size_t)device % 256 == 0);
    int kind = 0;
    for (char *pointer : {host, pinned, device, managed}) {
        OK(cudaPointerGetAttributes(&about, pointer + 1));
        EXPECT(about.type == kind++);
    }
    FAILS(cudaMemcpy(device, host, 16, (cudaMemcpyKind)9), InvalidMemcpyDirection);
    FAILS(cudaMemcpy2D(device, 8, host, 16, 16, 2, cudaMemcpyHostToDevice), InvalidPitchValue);
    FAILS(cudaMemcpyToSymbol(table, host, 20), InvalidValue);
    FAILS(cudaMemcpyToSymbol(host, host, 4), InvalidSymbol);
    FAILS(cudaFree(pinned), InvalidValue);
    FAILS(cudaFreeHost(device), InvalidValue);
    FAILS(cudaHostUnregister(host), HostMemoryNotRegistered);
    OK(cudaHostRegister(host, 64, 0));
    FAILS(cudaHostRegister(host + 8, 8, 0), HostMemoryAlreadyRegistered);
    FAILS(cudaMalloc(&device, 1ull << 40), MemoryAllocation);
    FAILS(cudaMalloc((void **)nullptr, 4), InvalidValue);
    OK(cudaHostUnregister(host)), OK(cudaFree(nullptr)), OK(cudaFreeHost(pinned)), OK(cudaFree(managed));
}

SCENARIO(launches) {
    FAILS(launch(empty, 0, 1), InvalidConfiguration);
    FAILS(launch(empty, dim3(1, 65536), 1), InvalidConfiguration);
    FAILS(launch(empty, 1, 1025), InvalidConfiguration);
    FAILS(launch(empty, 3, 1, 2), InvalidClusterSize);
    FAILS(launch(paired, 4, 1, 4), InvalidClusterSize);
    FAILS(launch(empty, 16, 1, 16), InvalidClusterSize);
    OK(cudaFuncSetAttribute(empty, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    OK(launch(empty, 16, 1, 16));
    FAILS(cudaLaunchKernel((void *)puts, 1, 1, nullptr, 0, 0), InvalidDeviceFunction);
    hungry<<<1, 1024>>>(nullptr);
    FAILS(cudaPeekAtLastError(), LaunchOutOfResources);
}

// NVIDIA's own calculator says what is right.
#include <cuda_occupancy.h>
SCENARIO(occupancy) {
    cudaDeviceProp properties;
    cudaFuncAttributes about;
    OK(cudaGetDeviceProperties(&properties, 0));
    OK(cudaFuncGetAttributes(&about, staged));
    EXPECT(about.sharedSizeBytes == 4000 && about.maxDynamicSharedSizeBytes == 45152 && about.binaryVersion == 90);
    OK(cudaFuncGetAttributes(&about, bounded));
    EXPECT(about.maxThreadsPerBlock == 64);
    for (void *kernel : {(void *)empty, (void *)staged, (void *)hungry})
        for (int threads : {1, 96, 160, 512})
            for (size_t bytes : {0, 7000, 40000}) {
                int blocks;
                OK(cudaFuncGetAttributes(&about, kernel));
                OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, bytes));
                cudaOccDeviceProp chip(properties);
                cudaOccFuncAttributes function(about);
                cudaOccDeviceState state;
                cudaOccResult result;
                EXPECT(!cudaOccMaxActiveBlocksPerMultiprocessor(&result, &chip, &function, &state, threads, bytes));
                EXPECT(blocks == result.activeBlocksPerMultiprocessor);
            }
}

SCENARIO(capture) {
    cudaStream_t one, other;
    cudaEvent_t outside, inside;
    cudaGraph_t graph;
    float time;
    void *memory;
    cudaStreamCreate(&one), cudaStreamCreate(&other), cudaEventCreate(&outside), cudaEventCreate(&inside);
    FAILS(cudaEventElapsedTime(&time, outside, inside), InvalidResourceHandle);
    OK(cudaEventRecord(outside));
#define SPOILS(call, name)                                         \
    OK(cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal)); \
    FAILS(call, name), FAILS(cudaStreamEndCapture(one, &graph), StreamCaptureInvalidated)
    SPOILS(cudaStreamSynchronize(one), StreamCaptureUnsupported);
    SPOILS(cudaMalloc(&memory, 16), StreamCaptureUnsupported);
    SPOILS(launch(empty, 1, 1), StreamCaptureImplicit);
    SPOILS(cudaStreamWaitEvent(one, outside), StreamCaptureIsolation);
    SPOILS((cudaEventRecord(inside, one), cudaEventSynchronize(inside)), CapturedEvent);
    OK(cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal));
    cudaEventRecord(inside, one), cudaStreamWaitEvent(other, inside), empty<<<1, 1, 0, other>>>();
    FAILS(cudaStreamEndCapture(one, &graph), StreamCaptureUnjoined);
    OK(cudaStreamDestroy(one));
    FAILS(cudaStreamSynchronize(one), InvalidResourceHandle);
}

SCENARIO(graph_updates) {
    int *sum = upload(Ints(1)), *scratch;
    cudaGraph_t graphs[3], outer;
    cudaGraphExec_t executable, nested;
    cudaGraphNode_t nodes[4], child;
    cudaGraphExecUpdateResultInfo result;
    cudaKernelNodeParams parameters;
    size_t count = 4;
    for (int at = 0; at < 3; at++) {
        OK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
        add<<<1, 1, 0, cudaStreamPerThread>>>(sum, at ? 10 : 1);
        if (at == 2) OK(cudaMallocAsync(&scratch, 4, cudaStreamPerThread)), OK(cudaFreeAsync(scratch, cudaStreamPerThread));
        OK(cudaStreamEndCapture(cudaStreamPerThread, &graphs[at]));
    }
    OK(cudaGraphInstantiate(&executable, graphs[0])), OK(cudaGraphLaunch(executable, 0));
    OK(cudaGraphExecUpdate(executable, graphs[1], &result)), OK(cudaGraphLaunch(executable, 0));
    FAILS(cudaGraphExecUpdate(executable, graphs[2], &result), GraphExecUpdateFailure);
    EXPECT(result.result == cudaGraphExecUpdateErrorTopologyChanged);
    OK(cudaGraphGetNodes(graphs[0], nodes, &count));
    OK(cudaGraphKernelNodeGetParams(nodes[0], &parameters));
    EXPECT(count == 1 && parameters.func == (void *)add && *(int *)parameters.kernelParams[1] == 1);
    *(int *)parameters.kernelParams[1] = 100;
    OK(cudaGraphExecKernelNodeSetParams(executable, nodes[0], &parameters)), OK(cudaGraphLaunch(executable, 0));
    OK(cudaGraphNodeSetEnabled(executable, nodes[0], 0)), OK(cudaGraphLaunch(executable, 0));
    OK(cudaGraphCreate(&outer, 0)), OK(cudaGraphAddChildGraphNode(&child, outer, nullptr, 0, graphs[1]));
    OK(cudaGraphInstantiate(&nested, outer)), OK(cudaGraphLaunch(nested, 0));
    OK(cudaGraphInstantiate(&nested, graphs[2])), OK(cudaGraphLaunch(nested, 0)), OK(cudaGraphLaunch(nested, 0));
    EXPECT(download(sum, 1)[0] == 141);
}

SCENARIO(edited_capture) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphNode_t apart;
    cudaStreamCaptureStatus status;
    size_t count;
    OK(cudaStreamCreate(&stream)), OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    empty<<<1, 1, 0, stream>>>();
    OK(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph));
    OK(cudaGraphAddEmptyNode(&apart, graph, nullptr, 0));
    OK(cudaStreamUpdateCaptureDependencies(stream, nullptr, nullptr, 0, cudaStreamSetCaptureDependencies));
    empty<<<1, 1, 0, stream>>>();
    OK(cudaStreamEndCapture(stream, &graph)), OK(cudaGraphGetRootNodes(graph, nullptr, &count));
    EXPECT(count == 3);
}

SCENARIO(library) {
    const char *ptx = ".version 8.0\n.target sm_80\n.address_size 64\n.global .u32 word;\n"
                      ".visible .entry set(.param .u32 value) { .reg .u32 v; ld.param.u32 v, [value]; st.global.u32 [word], v; }";
    cudaLibrary_t library;
    cudaKernel_t kernel;
    int value = 6, *word;
    void *arguments[] = {&value};
    OK(cudaLibraryLoadData(&library, ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
    FAILS(cudaLibraryGetKernel(&kernel, library, "get"), SymbolNotFound);
    OK(cudaLibraryGetKernel(&kernel, library, "set")), OK(cudaLaunchKernel((void *)kernel, 1, 1, arguments, 0, 0));
    OK(cudaLibraryGetGlobal((void **)&word, nullptr, library, "word"));
    EXPECT(download(word, 1)[0] == 6);
}
