// One kernel for each part of CUDA C++ that a module can hold.
#include <cooperative_groups.h>

__constant__ int primes[4] = {2, 3, 5, 7};
__device__ int counter = 100;
__device__ const char* words[2] = {"even", "odd"};

struct Pair {
  int first;
  float second;
};

__noinline__ __device__ Pair split(int value, const int* table) {
  if (value < 0) return {0, 0.5f};
  return {table[value % 4], value / 4 * 1.0f};
}

__global__ void calls(float* out, Pair offset) {
  int own[4];
  for (int at = 0; at < 4; ++at) own[at] = primes[(at + threadIdx.x) % 4];
  Pair one = split(int(threadIdx.x) - 2, own), other = split(threadIdx.x, primes);
  out[threadIdx.x] = one.first + one.second + 10 * other.first + offset.first * offset.second;
}

__noinline__ __device__ int twice(int x) { return 2 * x; }
__noinline__ __device__ int squared(int x) { return x * x; }
__device__ int (*operations[2])(int) = {twice, squared};

__global__ void pointers(int* out) { out[threadIdx.x] = operations[threadIdx.x % 2](threadIdx.x); }

__global__ void tickets(int* out) { out[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(&counter, 1); }

__global__ void wide(unsigned long long* out, unsigned long long seed) {
  unsigned __int128 value = seed;
  for (int round = 0; round <= threadIdx.x; ++round) value = value * seed + (value >> 3) - round;
  out[2 * threadIdx.x] = value, out[2 * threadIdx.x + 1] = value >> 64;
}

__global__ void functions(const float* x, float* out, double* precise) {
  float v = x[threadIdx.x];
  out[threadIdx.x] = sinf(1000 * v) + erff(v) + powf(fabsf(v), 1.5f) + atan2f(v, 2) + fmodf(7 * v, 3);
  precise[threadIdx.x] = exp(double(v)) + 1 / (2.0 + v * v) + sqrt(3.0 + v * v) + sin(double(v));
}

__global__ void logarithm(double* x) { *x = log(*x); }

__global__ void talks(int limit) {
  printf("%2d is %s: %.2f %llu\n", threadIdx.x, words[threadIdx.x % 2], threadIdx.x / 4.0, 1ull << 40);
  assert(threadIdx.x < limit);  // asserts
}

// Each lane takes a lock in turn, which needs diverged lanes to make progress.
__global__ void locks(int* lock, int* total) {
  while (atomicCAS(lock, 0, 1) != 0) {}
  __threadfence();
  *total += threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}

__global__ void branches_meet(int* out) {
  __shared__ int cells[32];
  if (threadIdx.x % 2) {
    cells[threadIdx.x] = threadIdx.x * 3;
    __syncwarp();
    out[threadIdx.x] = cells[threadIdx.x - 1];
  } else {
    cells[threadIdx.x] = -1 - atomicAdd(out + 32, 0) - threadIdx.x;
    __syncwarp();
    atomicAdd(out + threadIdx.x, cells[threadIdx.x + 1]);
  }
}

__global__ void __cluster_dims__(2) neighbours(int* out) {
  __shared__ int own;
  auto cluster = cooperative_groups::this_cluster();
  if (threadIdx.x == 0) own = 10 + blockIdx.x;
  cluster.sync();
  out[blockIdx.x * blockDim.x + threadIdx.x] = *cluster.map_shared_rank(&own, cluster.block_rank() ^ 1);
  cluster.sync();
}

__global__ void returns_early(int* out, int count) {
  extern __shared__ int rest[];
  if (threadIdx.x >= count) return;
  rest[threadIdx.x] = threadIdx.x;  // fills
  __syncthreads();
  out[threadIdx.x] = rest[count - 1 - threadIdx.x];
}

__global__ void skips_barrier(int* out, int count) {
  if (threadIdx.x < count) __syncthreads();  // divergent
  out[threadIdx.x] = 1;
}

__global__ void exchanges(int* out, int mask) {
  __shared__ int cells[32];
  cells[threadIdx.x] = threadIdx.x;  // gives
  if (mask >> threadIdx.x & 1) __syncwarp(mask);
  out[threadIdx.x] = cells[threadIdx.x ^ 1];  // takes
}

__global__ void endless(unsigned* out) {
  for (unsigned at = *out; at != 1; at += 2) out[1] = at;  // loops
}
