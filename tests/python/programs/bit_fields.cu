// Fills new memory a few bits at a time. Each faulty twin skips a word, which is then used.
#include "scenarios.cuh"

constexpr int COUNT = 256;
using Store = void(unsigned *word, unsigned mask, unsigned bits);

__device__ void plain(unsigned *word, unsigned mask, unsigned bits) { *word = *word & ~mask | bits; }
__device__ void and_or(unsigned *word, unsigned mask, unsigned bits) { atomicAnd(word, ~mask), atomicOr(word, bits); }
__device__ void swap(unsigned *word, unsigned mask, unsigned bits) {
    unsigned seen = __nv_atomic_load_n(word, __NV_ATOMIC_RELAXED), expected;
    do seen = atomicCAS(word, expected = seen, seen & ~mask | bits);
    while (seen != expected);
}
// These two accumulate into what should have been cleared.
__device__ void only_or(unsigned *word, unsigned, unsigned bits) { atomicOr(word, bits); } // or_into
__device__ void swap_sum(unsigned *word, unsigned, unsigned bits) {
    unsigned seen = __nv_atomic_load_n(word, __NV_ATOMIC_RELAXED), expected;
    do seen = atomicCAS(word, expected = seen, seen + bits); // add_into
    while (seen != expected);
}

template <Store store> __device__ void set(unsigned *words, int width, int at) {
    unsigned shift = at * width % 32, ones = (1 << width) - 1;
    store(words + at * width / 32, ones << shift, (at & ones) << shift);
}
__device__ int triple(const unsigned *words, int width, int at) {
    return 3 * (words[at * width / 32] >> at * width % 32 & (1 << width) - 1); // reads
}

// Neighbouring fields belong to different lanes, and to different blocks.
template <Store store> __global__ void fill(unsigned *words, int width, int count) {
    int at = threadIdx.x * gridDim.x + blockIdx.x;
    if (at < count) set<store>(words, width, at);
}
__global__ void fill_one_field(unsigned *words, int width, int field) { set<plain>(words, width, threadIdx.x * 32 / width + field); }
__global__ void use(int *out, const unsigned *words, int width) { out[threadIdx.x] = triple(words, width, threadIdx.x); }
__global__ void fill_and_use(int *out, int width, int count) {
    __shared__ unsigned words[COUNT];
    for (int at = 0; threadIdx.x == 0 && at < count; at++) set<plain>(words, width, at);
    __syncthreads();
    out[threadIdx.x] = triple(words, width, threadIdx.x);
}

template <class Run> void check(int width, bool faulty, Run run) {
    unsigned *words;
    int *out = upload(std::vector<int>(COUNT));
    cudaMalloc(&words, COUNT * width / 8);
    run(out, words, width, COUNT - (faulty ? 32 / width : 0));
    auto values = download(out, COUNT);
    for (int at = 0; at < COUNT; at++) EXPECT(values[at] == 3 * (at % (1 << width)));
}

template <Store store, bool clears = false> void atomically(int *out, unsigned *words, int width, int count) {
    if (clears) cudaMemset(words, 0, COUNT * width / 8);
    fill<store><<<2, COUNT / 2>>>(words, width, count);
    use<<<1, COUNT>>>(out, words, width);
}
void launch_by_launch(int *out, unsigned *words, int width, int count) {
    for (int field = 0; field < 32 / width; field++) fill_one_field<<<1, count * width / 32>>>(words, width, field);
    use<<<1, COUNT>>>(out, words, width);
}

SCENARIO(swap_loop) { check(4, faulty, atomically<swap>); }
SCENARIO(two_atomics) { check(2, faulty, atomically<and_or>); }
SCENARIO(nibbles) { check(4, faulty, launch_by_launch); }
SCENARIO(bytes) { check(8, faulty, launch_by_launch); }
SCENARIO(shared) {
    check(1, faulty, [](int *out, unsigned *, int width, int count) { fill_and_use<<<1, COUNT>>>(out, width, count); });
}
SCENARIO(or_into) { check(4, false, faulty ? atomically<only_or> : atomically<only_or, true>); }
SCENARIO(add_into) { check(4, false, faulty ? atomically<swap_sum> : atomically<swap_sum, true>); }
