// What needs a stack, a heap or the driver's help as it runs.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda/barrier>

namespace cg = cooperative_groups;

struct Tally {
  int sum;
  double leaves;
};

// Each call has an array of its own, which its callees read.
__device__ __noinline__ Tally descend(int n, const int* above) {
  int own[3] = {n, 2 * n, 3 * n};
  if (n < 2) return {above[n], 1};
  Tally left = descend(n - 1, own), right = descend(n - 2, own);
  return {left.sum - 2 * right.sum + own[n % 3], left.leaves + right.leaves};
}

__device__ int rises(int n);
__device__ __noinline__ int halves(int n) { return n < 2 ? 0 : 1 + 3 * (n % 2 ? rises(n) : halves(n / 2)) % 1001; }
__device__ __noinline__ int rises(int n) { return halves(3 * n + 1) ^ n; }

__device__ int unwinds(int n);
__device__ __noinline__ int stops(int n) { return 7; }
__device__ int (*steps[])(int) = {stops, unwinds};
__device__ __noinline__ int unwinds(int n) { return n + 2 * steps[n > 0](n - 1); }

__device__ __noinline__ int bottomless(volatile int* cell) { return *cell * bottomless(cell) + *cell; }

struct Node {
  int value;
  Node* next;
};

extern "C" {

__global__ void recurses(int* out) {
  int n = threadIdx.x, top[2] = {5, 6};
  Tally tally = descend(n, top);
  out[4 * n] = tally.sum, out[4 * n + 1] = tally.leaves;
  out[4 * n + 2] = halves(n), out[4 * n + 3] = unwinds(n);
}

__global__ void overflows(int* out) { *out = bottomless(out); }  // descends

__global__ void builds_lists(Node** heads) {
  Node* head = nullptr;
  for (int value = 0; value <= threadIdx.x; value++) head = new Node{value * value, head};
  heads[threadIdx.x] = head;
}

__global__ void sums_lists(Node** heads, int* out) {
  for (Node *node = heads[threadIdx.x ^ 1], *next; node; node = next) {
    out[threadIdx.x] += node->value, next = node->next;
    delete node;
  }
}

__global__ void passes_round(int* cells, int* out, int syncs) {
  cg::grid_group grid = cg::this_grid();
  int rank = grid.thread_rank(), size = grid.size();
  for (int round = 0; round < 2; round++) {
    cells[rank] = rank + out[rank];
    if (syncs) grid.sync();
    out[rank] = cells[(rank + 40) % size];
    grid.sync();
  }
}

__global__ void sums_tiles(int* out) {
  auto tile = cg::tiled_partition<64>(cg::this_thread_block());
  out[threadIdx.x] = cg::reduce(tile, int(threadIdx.x), cg::plus<int>()) + tile.shfl(int(threadIdx.x), 33);
}

__global__ void leaves_early(int* out) {
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  __shared__ int cells[64];
  if (threadIdx.x == 0) init(&barrier, 64);
  __syncthreads();
  cells[threadIdx.x] = 3 * threadIdx.x;
  if (threadIdx.x >= 32) return barrier.arrive_and_drop();
  barrier.arrive_and_wait();
  cells[threadIdx.x] += cells[threadIdx.x + 32];
  barrier.arrive_and_wait();
  out[threadIdx.x] = cells[31 - threadIdx.x];
}

__global__ void counts_widely(unsigned __int128* total) {
  unsigned __int128 seen = 0, expected, step = (unsigned __int128)threadIdx.x << 62 | 1;
  do expected = seen, seen = atomicCAS(total, expected, expected + step);
  while (seen != expected);
}
}
