// One block multiplies 128 x 64 by the transpose of 16 x 64, in tensor memory.
#include "scenarios.cuh"
#include <cuda/ptx>
#include <cuda_bf16.h>

namespace ptx = cuda::ptx;
constexpr int M = 128, N = 16, K = 64;

// Core matrices of 8 rows and 16 bytes, with those along K side by side.
__device__ int place(int row, int k) { return row / 8 * 8 * K + k / 8 * 64 + row % 8 * 8 + k % 8; }

__device__ uint64_t describe(const void *start) {
    return __cvta_generic_to_shared(start) >> 4 | (128ull >> 4) << 16 | (16ull * K >> 4) << 32 | 1ull << 46;
}

__device__ void multiply(uint32_t sums, uint64_t a, uint64_t b, uint32_t instruction, int adds) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p;}"
                 ::"r"(sums), "l"(a), "l"(b), "r"(instruction), "r"(adds));
}

__global__ void gemm(const nv_bfloat16 *a, const nv_bfloat16 *b, float *c, bool skips_wait) {
    __shared__ alignas(128) nv_bfloat16 left[M * K], right[N * K];
    __shared__ uint64_t done;
    __shared__ uint32_t accumulator;
    int row = threadIdx.x;
    for (int k = 0; k < K; k++) {
        left[place(row, k)] = a[row * K + k];
        if (row < N) right[place(row, k)] = b[row * K + k];
    }
    if (row < 32) ptx::tcgen05_alloc(ptx::cta_group_1, &accumulator, 32);
    if (row == 0) ptx::mbarrier_init(&done, 1);
    ptx::fence_proxy_async();
    ptx::tcgen05_fence_before_thread_sync();
    __syncthreads();
    ptx::tcgen05_fence_after_thread_sync();
    if (row == 0) {
        uint32_t instruction = 1 << 4 | 1 << 7 | 1 << 10 | N / 8 << 17 | M / 16 << 24;
        for (int k = 0; k < K; k += 16)
            multiply(accumulator, describe(left + place(0, k)), describe(right + place(0, k)), instruction, k); // multiplies
        ptx::tcgen05_commit(ptx::cta_group_1, &done);
    }
    while (!skips_wait && !ptx::mbarrier_try_wait_parity(&done, 0)) {}
    __syncwarp();
    ptx::tcgen05_fence_after_thread_sync();
    uint32_t sums[N];
    ptx::tcgen05_ld_32x32b(sums, accumulator + (row / 32 * 32 << 16)); // loads
    ptx::tcgen05_wait_ld();
    for (int column = 0; column < N; column++) c[row * N + column] = __uint_as_float(sums[column]);
    ptx::tcgen05_fence_before_thread_sync();
    __syncthreads();
    ptx::tcgen05_fence_after_thread_sync();
    if (row < 32) ptx::tcgen05_dealloc(ptx::cta_group_1, accumulator, 32);
}

SCENARIO(product) {
    std::vector<nv_bfloat16> a(M * K), b(N * K);
    std::vector<float> expected(M * N);
    for (int at = 0; at < M * K; at++) a[at] = at % 13 - 6, b[at % (N * K)] = at % 7 - 3;
    for (int at = 0; at < M * N * K; at++)
        expected[at / K] += float(a[at / K / N * K + at % K]) * float(b[at / K % N * K + at % K]);
    float *c;
    OK(cudaMalloc(&c, 4 * M * N));
    gemm<<<1, M>>>(upload(a), upload(b), c, faulty);
    EXPECT(download(c, M * N) == expected);
}
