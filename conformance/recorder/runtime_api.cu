// Asks the CUDA runtime questions, and prints one answer a line. With an argument, it runs one kernel
// that fails. `runtime_api.py` records the answers of a chip.
#include <cassert>
#include <cstdio>
#include <cstring>
#include <cuda.h>
#include <cuda_runtime.h>

#define ASK(call) (printf("%s: %d\n", #call, (int)(call)), (void)cudaGetLastError())

__device__ int table[4] = {1, 2, 3, 4};
__global__ void empty() {}
__global__ void __launch_bounds__(64) bounded() {}
__global__ void __cluster_dims__(2) paired() {}
__global__ void staged(int *out) {
    __shared__ int stage[1000];
    stage[threadIdx.x] = 1;
    __syncthreads();
    if (out) *out = stage[1];
}
__global__ void store(int *out) { *out = 1; }
__global__ void asserts(int value) { assert(value); }
__global__ void traps() { __trap(); }

template <class Kernel> cudaError_t launch(Kernel kernel, dim3 grid, dim3 block, size_t shared = 0, int cluster = 0, int cooperative = 0) {
    cudaLaunchAttribute attribute = {};
    attribute.id = cluster ? cudaLaunchAttributeClusterDimension : cudaLaunchAttributeCooperative;
    attribute.val.clusterDim = {unsigned(cluster ? cluster : cooperative), 1, 1};
    cudaLaunchConfig_t config = {grid, block, shared, 0, &attribute, 1};
    return cudaLaunchKernelEx(&config, kernel);
}

void devices() {
    for (int number = 0; number < 148; number++) {
        int value = 0, error = cudaDeviceGetAttribute(&value, (cudaDeviceAttr)number, 0);
        printf("attribute %d: %d\n", number, error ? -1000 - error : value);
    }
    cudaGetLastError();
    for (int number = 0; number < 8; number++) {
        size_t value = 0;
        int error = cudaDeviceGetLimit(&value, (cudaLimit)number);
        printf("limit %d: %d %zu\n", number, error, value);
    }
    int least, greatest, count;
    unsigned flags;
    ASK((cudaDeviceGetStreamPriorityRange(&least, &greatest), greatest));
    ASK((cudaGetDeviceFlags(&flags), flags));
    ASK(cudaSetDevice(99));
    ASK(cudaGetDeviceCount(nullptr));
    ASK(cudaDeviceEnablePeerAccess(0, 0));
    ASK((cudaDeviceCanAccessPeer(&count, 0, 0), count));
    ASK((cudaSetDevice(99), cudaGetDeviceCount(&count), cudaPeekAtLastError()));
}

void memory() {
    char *a, *b, *pinned, *managed, host[4096] = {};
    size_t pitch;
    cudaPointerAttributes about;
    cudaMalloc(&a, 256), cudaMalloc(&b, 256), cudaMemset(a, 0, 256), cudaMemset(b, 0, 256);
    cudaMallocHost(&pinned, 256), cudaMallocManaged(&managed, 256);
    ASK(cudaMemcpy(a, host, 4096, cudaMemcpyHostToDevice));
    ASK(cudaMemcpy(host, a, 16, cudaMemcpyHostToDevice));
    ASK(cudaMemcpy(a, host, 16, cudaMemcpyDeviceToHost));
    ASK(cudaMemcpy(a, b, 16, cudaMemcpyHostToDevice));
    ASK(cudaMemcpy(a, b, 16, cudaMemcpyDeviceToHost));
    ASK(cudaMemcpy(a, host, 16, cudaMemcpyDeviceToDevice));
    ASK(cudaMemcpy(a, pinned, 16, cudaMemcpyDeviceToDevice));
    ASK(cudaMemcpy(a, host, 16, (cudaMemcpyKind)9));
    ASK(cudaMemcpy(nullptr, host, 16, cudaMemcpyHostToDevice));
    ASK(cudaMemcpy(nullptr, nullptr, 0, cudaMemcpyHostToDevice));
    ASK(cudaMemcpy2D(a, 8, host, 16, 16, 2, cudaMemcpyHostToDevice));
    ASK(cudaMemset(a, 0, 4096));
    ASK(cudaMemset(host, 0, 16));
    ASK(cudaMemset(pinned, 0, 16));
    ASK(cudaMemset2D(a, 8, 0, 16, 2));
    ASK(cudaMemcpyToSymbol(table, host, 20));
    ASK(cudaMemcpyToSymbol(table, host, 4, 0, cudaMemcpyDeviceToHost));
    ASK(cudaMemcpyToSymbol(host, host, 4));
    ASK(cudaFree(a + 16));
    ASK(cudaFree(host));
    ASK(cudaFree(pinned));
    ASK(cudaFreeHost(a));
    ASK(cudaFree(nullptr));
    ASK((cudaPointerGetAttributes(&about, host), about.type * 100 + about.device));
    ASK((cudaPointerGetAttributes(&about, a + 8), about.type * 100 + (about.devicePointer == a + 8)));
    ASK((cudaPointerGetAttributes(&about, pinned), about.type));
    ASK((cudaPointerGetAttributes(&about, managed), about.type));
    ASK(cudaHostGetDevicePointer(&b, host, 0));
    ASK(cudaHostUnregister(host));
    ASK(cudaHostRegister(host, 64, 0));
    ASK(cudaHostRegister(host, 64, 0));
    ASK(cudaHostUnregister(host));
    ASK(cudaMemPrefetchAsync(a, 16, {cudaMemLocationTypeDevice, 0}, 0));
    ASK((cudaFree(a), cudaFree(a)));
    ASK((cudaMalloc(&a, 0), a == nullptr));
    ASK(cudaMallocManaged(&a, 0));
    ASK(cudaMalloc(&a, 1ull << 40));
    ASK((cudaMallocPitch(&a, &pitch, 100, 3), pitch));
}

void launches() {
    cudaFuncAttributes about;
    int blocks;
    size_t bytes;
    ASK(launch(empty, 0, 1));
    ASK(launch(empty, dim3(1, 65536), 1));
    ASK(launch(empty, 1, 1025));
    ASK(launch(empty, 1, dim3(1, 1, 65)));
    ASK((empty<<<1, 1025>>>(), cudaPeekAtLastError()));
    ASK(launch(bounded, 1, 65));
    ASK(launch(empty, 1, 1, 49153));
    ASK(launch(empty, 3, 1, 0, 2));
    ASK(launch(empty, 16, 1, 0, 16));
    ASK(launch(paired, 4, 1, 0, 4));
    ASK(launch(paired, 3, 1));
    ASK(launch(empty, 1000, 1024, 0, 0, 1));
    ASK(cudaLaunchKernel((void *)puts, 1, 1, nullptr, 0, 0));
    ASK(cudaFuncSetAttribute(staged, cudaFuncAttributeMaxDynamicSharedMemorySize, 227 * 1024));
    ASK((cudaFuncGetAttributes(&about, staged), about.sharedSizeBytes));
    ASK(about.maxDynamicSharedSizeBytes);
    ASK(about.ptxVersion * 1000 + about.binaryVersion);
    ASK((cudaFuncGetAttributes(&about, bounded), about.maxThreadsPerBlock));
    ASK((cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, staged, 96, 20000), blocks));
    ASK((cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, empty, 160, 0), blocks));
    ASK((cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, empty, 32, 60000), blocks));
    ASK((cudaOccupancyAvailableDynamicSMemPerBlock(&bytes, staged, 8, 32), bytes));
    ASK(cudaDeviceSynchronize());
}

void streams() {
    cudaStream_t one, other;
    cudaEvent_t start, end, untimed;
    cudaGraph_t graph;
    float time;
    void *memory;
    cudaStreamCreate(&one), cudaStreamCreate(&other);
    cudaEventCreate(&start), cudaEventCreate(&end), cudaEventCreateWithFlags(&untimed, cudaEventDisableTiming);
    ASK(cudaEventQuery(start));
    ASK(cudaEventElapsedTime(&time, start, end));
    ASK((cudaEventRecord(start), cudaEventRecord(untimed), cudaDeviceSynchronize(), cudaEventElapsedTime(&time, start, untimed)));
    ASK(cudaStreamCreateWithFlags(&one, 8));
    ASK(cudaStreamDestroy(0));
    ASK(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
    ASK(cudaStreamEndCapture(one, &graph));
#define UNDER_CAPTURE(call) \
    cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal), ASK(call), printf("  and its end: %d\n", cudaStreamEndCapture(one, &graph))
    UNDER_CAPTURE(cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal));
    UNDER_CAPTURE(cudaStreamSynchronize(one));
    UNDER_CAPTURE(cudaDeviceSynchronize());
    UNDER_CAPTURE(cudaMalloc(&memory, 16));
    UNDER_CAPTURE(launch(empty, 1, 1));
    UNDER_CAPTURE(cudaStreamWaitEvent(one, start));
    UNDER_CAPTURE((cudaEventRecord(end, one), cudaEventSynchronize(end)));
    UNDER_CAPTURE((cudaEventRecord(end, one), cudaStreamWaitEvent(other, end)));
    UNDER_CAPTURE((cudaEventRecord(end, one), cudaStreamWaitEvent(other, end), empty<<<1, 1, 0, other>>>(), 0));
}

void failure(const char *name) {
    char *memory, host[4];
    cudaMalloc(&memory, 16);
    if (!strcmp(name, "null")) store<<<1, 1>>>(nullptr);
    if (!strcmp(name, "host")) store<<<1, 1>>>((int *)host);
    if (!strcmp(name, "misaligned")) store<<<1, 1>>>((int *)(memory + 1));
    if (!strcmp(name, "assert")) asserts<<<1, 1>>>(0);
    if (!strcmp(name, "trap")) traps<<<1, 1>>>();
    ASK(cudaDeviceSynchronize());
    ASK(cudaGetLastError());
    ASK(cudaMalloc(&memory, 16));
    ASK(launch(empty, 1, 1));
}

int main(int count, char **arguments) {
    setvbuf(stdout, nullptr, _IONBF, 0);
    if (count > 1) return failure(arguments[1]), 0;
    devices(), memory(), launches(), streams();
}
