// Faults that well-known libraries had to mend, cut down. Each kernel is correct if FIXED is 1.
#include "instructions.cuh"

// DeepEP, pull request 642. Threads read a buffer and release it.
// A bulk copy refills it with no proxy fence between.
extern "C" __global__ void refill_without_proxy_fence(const float* in, float* out) {
  __shared__ alignas(128) float row[128];
  __shared__ u64 full;
  if (threadIdx.x == 0) { bar_init(&full, 1); bar_publish(); }
  for (int step = 0; step < 2; step++) {
    __syncthreads();
    if (threadIdx.x == 0) { bar_arrive_expect(&full, sizeof row); bulk_in(row, in + 128 * step, sizeof row, &full); }
    bar_wait(&full, step);
    out[128 * step + threadIdx.x] = row[threadIdx.x];
    if (FIXED) proxy_fence();
  }
}

#if __CUDA_ARCH__ >= 1000
// CUTLASS 3314. Each block of a pair loads 512 bytes, and the even block's barrier counts them all.
extern "C" __global__ void __cluster_dims__(2) wrong_bytes_for_a_pair(const __grid_constant__ TensorMap map, float* out, u32 bytes) {
  __shared__ alignas(128) float tile[4 * 32];
  __shared__ u64 full;
  if (threadIdx.x == 0) { bar_init(&full, 1); bar_publish(); }
  cluster_sync();
  if (threadIdx.x == 0) {
    if (rank() == 0) bar_arrive_expect(&full, FIXED ? 1024 : bytes);
    pair_tile_in(tile, &map, 0, 4 * rank(), &full);
  }
  if (rank() == 0) bar_wait(&full, 0);
  cluster_sync();
  out[128 * rank() + threadIdx.x] = tile[threadIdx.x];
}

// CUTLASS 3435. Nothing orders the peer's allocation before this block frees the pair's columns.
extern "C" __global__ void __cluster_dims__(2) free_before_the_peer_allocates() {
  __shared__ u32 slot;
  cluster_sync();
  if (threadIdx.x < 32) tm_alloc<2>(&slot);
  tm_sync();
  if (FIXED) cluster_sync();
  if (threadIdx.x < 32) tm_free<2>(slot);
}

// FlashAttention 182.
// Warps 0-3 read the accumulator, use the value, and hand it back to warp 4 without waiting for the load.
extern "C" __global__ void release_without_waiting_for_the_load(u32* out) {
  __shared__ alignas(128) u32 a[1024], b[128];
  __shared__ u64 full, empty;
  __shared__ u32 slot;
  u32 t = threadIdx.x;
  for (u32 i = t; i < 1024; i += 160) a[i] = 0x3c003c00;
  if (t < 128) b[t] = 0x3c003c00;
  if (t == 0) { bar_init(&full, 1); bar_init(&empty, 128); bar_publish(); }
  if (t >= 128) tm_alloc<1>(&slot);
  proxy_fence();
  tm_sync();
  for (u32 step = 0; step < 2; step++) {
    if (t == 128) {
      if (step) { bar_wait(&empty, 0); tm_after(); }
      tm_mma(slot, a, b);
      tm_commit(&full);
    } else if (t < 128) {
      bar_wait(&full, step);
      tm_after();
      u32 value = tm_ld(slot + (t / 32 * 32 << 16));
      if (FIXED) tm_wait_ld();
      out[128 * step + t] = value;
      tm_before();
      bar_arrive(&empty);
    }
  }
  __syncwarp();
  if (t < 128) tm_wait_ld();
  tm_sync();
  if (t >= 128) tm_free<1>(slot);
}

// SGLang 39124.
// Threads fill the operands, and the tensor core reads them after a barrier but no proxy fence.
extern "C" __global__ void mma_without_proxy_fence(u32* out) {
  __shared__ alignas(128) u32 a[1024], b[128];
  __shared__ u64 done;
  __shared__ u32 slot;
  u32 t = threadIdx.x;
  if (t == 0) { bar_init(&done, 1); bar_publish(); }
  if (t < 32) tm_alloc<1>(&slot);
  tm_sync();
  for (u32 i = t; i < 1024; i += 128) a[i] = 0x3c003c00;
  b[t] = 0x3c003c00;
  if (FIXED) proxy_fence();
  tm_sync();
  if (t == 0) { tm_mma(slot, a, b); tm_commit(&done); }
  bar_wait(&done, 0);
  tm_after();
  __syncwarp();
  u32 value = tm_ld(slot + (t / 32 * 32 << 16));
  tm_wait_ld();
  out[t] = value;
  tm_sync();
  if (t < 32) tm_free<1>(slot);
}
#endif
