// Doubles a matrix tile by tile, through shared memory, with TMA and an mbarrier.
#include <cuda/barrier>
#include <cuda/ptx>

struct alignas(64) TensorMap {
  char opaque[128];
};

__global__ void scale(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to) {
  __shared__ alignas(128) float tile[16][32];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> loaded;
  const int corner[2] = {int(blockIdx.x) * 32, int(blockIdx.y) * 16};
  namespace ptx = cuda::ptx;

  if (threadIdx.x == 0) {
    init(&loaded, blockDim.x);
    ptx::fence_proxy_async();
  }
  __syncthreads();

  cuda::barrier<cuda::thread_scope_block>::arrival_token token;
  if (threadIdx.x == 0) {
    auto* handle = cuda::device::barrier_native_handle(loaded);
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &from, corner, handle);  // load
    token = cuda::device::barrier_arrive_tx(loaded, 1, sizeof(tile) + EXTRA_BYTES);
  } else {
    token = loaded.arrive();
  }
  if (WAITS) loaded.wait(cuda::std::move(token));  // wait

  for (int row = threadIdx.x / 32; row < 16; row += blockDim.x / 32) {
    tile[row][threadIdx.x % 32] *= 2;  // use
  }
  ptx::fence_proxy_async();
  __syncthreads();

  if (threadIdx.x == 0) {
    ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &to, corner, tile);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
  }
}
