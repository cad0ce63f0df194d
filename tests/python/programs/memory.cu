// Allocations, copies and launches, each used well and badly.
#include "scenarios.cuh"
#include <cassert>
#include <cooperative_groups.h>
#include <xmmintrin.h>

using Ints = std::vector<int>;

__constant__ int factors[4];
__device__ int total = 100;
__managed__ int shared_with_host = 1;

namespace kernels {
template <class T> __global__ void triple(T *out, const T *in) { out[threadIdx.x] = 3 * in[threadIdx.x]; } // triple
}
using kernels::triple;
__global__ void follow(int *out, int **table, int at) { *out = table[0][at]; } // follow
__global__ void scale() { total += factors[3] * shared_with_host, shared_with_host = 9; }
__global__ void checks(int value) { assert(value > 0); } // checks
__global__ void greet() { printf("kernel\n"); }
__global__ void stage(int *out) {
    extern __shared__ int staged[];
    staged[20000] = 3, *out = staged[20000];
}
__global__ void meet(int *slots) {
    slots[blockIdx.x] = blockIdx.x;
    cooperative_groups::this_grid().sync();
    slots[gridDim.x + blockIdx.x] = slots[gridDim.x - 1 - blockIdx.x];
}
struct Shape {
    __device__ virtual int corners() { return 0; }
};
struct Square : Shape {
    __device__ int corners() override { return 4; }
};
__global__ void create(Shape **shape) { *shape = new Square; }
__global__ void ask(Shape **shape, int *out) { *out = (*shape)->corners(); }

SCENARIO(virtual_call) {
    Shape **shape = upload(std::vector<Shape *>(1));
    int *out = upload(Ints(1));
    create<<<1, 1>>>(shape), ask<<<1, 1>>>(shape, out);
    EXPECT(download(out, 1)[0] == 4);
}

SCENARIO(unwritten) {
    int *in, *copy, *out = upload(Ints(8));
    cudaMalloc(&in, 32), cudaMalloc(&copy, 32);
    cudaMemset(in, 0, faulty ? 28 : 32);
    cudaMemcpy(copy, in, 32, cudaMemcpyDeviceToDevice);
    triple<<<1, 8>>>(out, copy);
}

SCENARIO(half_written) {
    int *out;
    cudaMalloc(&out, 32);
    triple<<<1, faulty ? 4 : 8>>>(out, upload(Ints(8)));
    download(out, 8);
}

SCENARIO(overrun) { triple<<<1, faulty ? 9 : 8>>>(upload(Ints(9)), upload(Ints(8))); }

SCENARIO(far_overrun) {
    int **table = upload(std::vector<int *>{upload(Ints(8, 5))}), *out = upload(Ints(1));
    follow<<<1, 1>>>(out, table, faulty ? 1000 : 7);
    EXPECT(download(out, 1)[0] == 5);
}

SCENARIO(freed) {
    int *in = upload(Ints(8));
    if (faulty) cudaFree(in); // frees
    triple<<<1, 8>>>(upload(Ints(8)), in);
}

SCENARIO(host_pointer) {
    Ints in(8, 4);
    if (!faulty) OK(cudaHostRegister(in.data() + 1, 28, 0));
    int *out = upload(Ints(7));
    triple<<<1, 7>>>(out, in.data() + 1);
    EXPECT(download(out, 7) == Ints(7, 12));
}

SCENARIO(long_copy) {
    Ints host(16);
    auto error = cudaMemcpy(upload(Ints(8)) + 1, host.data(), faulty ? 32 : 28, cudaMemcpyHostToDevice); // long_copy
    EXPECT(error == (faulty ? cudaErrorInvalidValue : cudaSuccess));
}

SCENARIO(stale_copy) {
    int *managed, host;
    cudaMallocManaged(&managed, 4), *managed = 1;
    if (faulty) cudaFree(managed);
    cudaMemcpy(&host, managed, 4, cudaMemcpyDefault); // stale_copy
}

SCENARIO(wrong_direction) {
    int host;
    cudaMemcpy(&host, upload(Ints(1)), 4, faulty ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost); // wrong_direction
}

SCENARIO(double_free) {
    int *memory = upload(Ints(1));
    for (int turn = 0; turn <= faulty; turn++) cudaFree(memory); // double_free
}

SCENARIO(large_shared) {
    if (!faulty) OK(cudaFuncSetAttribute(stage, cudaFuncAttributeMaxDynamicSharedMemorySize, 100000));
    stage<<<1, 1, 100000>>>(upload(Ints(1))); // large_shared
    EXPECT(cudaGetLastError() == (faulty ? cudaErrorInvalidValue : cudaSuccess));
}

SCENARIO(cooperative) {
    int blocks, multiprocessors, *slots = upload(Ints(8));
    void *arguments[] = {&slots};
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, meet, 1, 0));
    OK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    auto error = cudaLaunchCooperativeKernel(meet, faulty ? blocks * multiprocessors + 1 : 4, 1, arguments); // cooperative
    EXPECT(faulty ? error == cudaErrorCooperativeLaunchTooLarge : download(slots, 8) == (Ints{0, 1, 2, 3, 3, 2, 1, 0}));
}

SCENARIO(assertion) { checks<<<1, 1>>>(!faulty); }

SCENARIO(peer) {
    int *remote = upload(Ints(8, 3));
    OK(cudaSetDevice(1));
    if (!faulty) OK(cudaDeviceEnablePeerAccess(0, 0));
    int *out = upload(Ints(8));
    triple<<<1, 8>>>(out, remote);
    EXPECT(download(out, 8) == Ints(8, 9));
}

SCENARIO(symbols) {
    int seven = 7, *address;
    shared_with_host = 3;
    OK(cudaMemcpyToSymbol(factors, &seven, 4, 12));
    scale<<<1, 1>>>();
    OK(cudaGetSymbolAddress((void **)&address, total));
    triple<<<1, 1>>>(address, address);
    OK(cudaMemcpyFromSymbol(&seven, total, 4));
    EXPECT(seven == 363 && shared_with_host == 9);
}

SCENARIO(pitched) {
    cudaPitchedPtr volume;
    cudaExtent extent = {3, 2, 2};
    char in[] = "abcdefghijkl", out[13] = {};
    OK(cudaMalloc3D(&volume, extent));
    cudaMemcpy3DParms copy = {nullptr, {}, {in, 3, 3, 2}, nullptr, {}, volume, extent, cudaMemcpyHostToDevice};
    OK(cudaMemcpy3D(&copy));
    OK(cudaMemset2D((char *)volume.ptr + 1, volume.pitch, '-', 1, 3));
    OK(cudaMemcpy2D(out, 3, volume.ptr, volume.pitch, 3, 4, cudaMemcpyDeviceToHost));
    EXPECT(std::string(out) == "a-cd-fg-ijkl");
}

SCENARIO(copied_unwritten) {
    int *out = upload(Ints(8)), *in = upload(Ints(8, 1)), *fresh;
    cudaMalloc(&fresh, 32), cudaMemset(fresh, 0, 16);
    cudaMemcpy(in + 1, fresh, faulty ? 20 : 16, cudaMemcpyDeviceToDevice);
    triple<<<1, 8>>>(out, in);
    EXPECT(download(out, 8) == Ints({3, 0, 0, 0, 0, 3, 3, 3}));
}

// The system would put these mappings side by side.
SCENARIO(managed_overrun) {
    int *pages[4];
    for (auto &page : pages) cudaMallocManaged(&page, 4096), cudaMemset(page, 0, 4096);
    follow<<<1, 1>>>(upload(Ints(1)), upload(std::vector<int *>{pages[2]}), faulty ? 1024 : 1023);
}

SCENARIO(reset) {
    shared_with_host = 5;
    OK(cudaDeviceReset());
    EXPECT(shared_with_host == 1);
    scale<<<1, 1>>>(), OK(cudaDeviceSynchronize());
    EXPECT(shared_with_host == 9);
}

SCENARIO(managed_on_two) {
    scale<<<1, 1>>>(), cudaSetDevice(1), scale<<<1, 1>>>();
}

SCENARIO(subnormals) {
    float *values = upload(std::vector<float>{1e-40f});
    _mm_setcsr(_mm_getcsr() | 0x8040);
    triple<<<1, 1>>>(values, values);
    EXPECT((_mm_getcsr() & 0x8040) == 0x8040 && download((int *)values, 1)[0] == 3 * 71362);
}

SCENARIO(properties) {
    cudaDeviceProp p;
    static_assert(sizeof(p) == 1008);
    OK(cudaGetDeviceProperties(&p, 0));
    printf("%s %d.%d %d %zu %zu %zu %d %d %d\n", p.name, p.major, p.minor, p.multiProcessorCount, p.totalGlobalMem >> 30,
           p.sharedMemPerBlockOptin, p.reservedSharedMemPerBlock, p.maxGridSize[1], p.clusterLaunch, p.hostNumaId);
}

SCENARIO(prints) { greet<<<1, 1>>>(), puts("host"); }

SCENARIO(host_reads) { printf("%d\n", *upload(Ints(1))); }

SCENARIO(texture) {
    cudaArray_t array;
    auto format = cudaCreateChannelDesc<float>();
    EXPECT(cudaMallocArray(&array, &format, 4) == cudaErrorNotSupported); // texture
}
