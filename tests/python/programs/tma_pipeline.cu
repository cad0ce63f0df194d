// A producer warp loads tiles through two stages, and a consumer warp sums their columns.
#include "scenarios.cuh"
#include <cuda.h>
#include <cuda/ptx>

namespace ptx = cuda::ptx;
constexpr int ROWS = 8, COLUMNS = 32, TILES = 6, STAGES = 2;

__device__ void wait(uint64_t *barrier, int phase) {
    while (!ptx::mbarrier_try_wait_parity(barrier, phase)) {} // waits
}

template <int Stages>
__global__ void sum_columns(const __grid_constant__ CUtensorMap map, float *sums, bool releases_early) {
    __shared__ alignas(128) float tiles[Stages][ROWS][COLUMNS];
    __shared__ uint64_t full[Stages], empty[Stages];
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < Stages; stage++)
            ptx::mbarrier_init(&full[stage], 1), ptx::mbarrier_init(&empty[stage], 32);
        ptx::fence_proxy_async();
    }
    __syncthreads();
    float sum = 0;
    for (int tile = 0; tile < TILES; tile++) {
        int stage = tile % Stages, phase = tile / Stages % 2, at[] = {0, tile * ROWS};
        if (threadIdx.x == 32) {
            if (tile >= Stages) wait(&empty[stage], phase ^ 1);
            ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full[stage], sizeof(tiles[0]));
            ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tiles[stage], &map, at, &full[stage]); // loads
        } else if (threadIdx.x < 32) {
            wait(&full[stage], phase);
            if (releases_early) ptx::mbarrier_arrive(&empty[stage]);
            for (int row = 0; row < ROWS; row++) sum += tiles[stage][row][threadIdx.x]; // reads
            ptx::fence_proxy_async();
            if (!releases_early) ptx::mbarrier_arrive(&empty[stage]);
        }
    }
    if (threadIdx.x < 32) sums[threadIdx.x] = sum;
}

CUresult encode(CUtensorMap *map, float *matrix, uint64_t stride) {
    uint64_t sizes[] = {COLUMNS, ROWS * TILES};
    uint32_t box[] = {COLUMNS, ROWS}, steps[] = {1, 1};
    void *found;
    OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault));
    EXPECT(found == (void *)cuTensorMapEncodeTiled);
    return cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, matrix, sizes, &stride, box, steps, {}, {}, {}, {}); // encodes
}

SCENARIO(pipeline) {
    std::vector<float> matrix(TILES * ROWS * COLUMNS), expected(COLUMNS);
    for (size_t at = 0; at < matrix.size(); at++) expected[at % COLUMNS] += matrix[at] = at % 97;
    CUtensorMap map;
    EXPECT(encode(&map, upload(matrix), 4 * COLUMNS) == CUDA_SUCCESS);
    float *sums = upload(std::vector<float>(COLUMNS));
    sum_columns<STAGES><<<1, 64>>>(map, sums, faulty); // launches
    EXPECT(download(sums, COLUMNS) == expected || faulty);
}

SCENARIO(wide_fill) {
    int *words = upload(std::vector<int>(3));
    EXPECT(cuMemsetD32Async((CUdeviceptr)words, 70000, 2, 0) == CUDA_SUCCESS);
    EXPECT(download(words, 3) == (std::vector<int>{70000, 70000, 0}));
}

SCENARIO(stride) {
    CUtensorMap map;
    CUresult result = encode(&map, upload(std::vector<float>(4096)), faulty ? 132 : 144);
    EXPECT(result == (faulty ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS));
}
