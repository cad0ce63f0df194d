// One-line wrappers of PTX instructions.
#pragma once
#define D __device__ __forceinline__
#define ASM(...) asm volatile(__VA_ARGS__)
typedef unsigned u32;
typedef unsigned long long u64;
struct alignas(64) TensorMap { char opaque[128]; };
D u32 sa(const void* p) { return (u32)__cvta_generic_to_shared(p); }
D void bar_init(u64* b, u32 n) { ASM("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(sa(b)), "r"(n) : "memory"); }
D void bar_publish() { ASM("fence.mbarrier_init.release.cluster;" ::: "memory"); }
D void bar_arrive(u64* b) { ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(sa(b)) : "memory"); }
D void bar_arrive_expect(u64* b, u32 n) { ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(sa(b)), "r"(n) : "memory"); }
D void bar_wait(u64* b, u32 parity) {
  ASM("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" :: "r"(sa(b)), "r"(parity) : "memory");
}
D void proxy_fence() { ASM("fence.proxy.async.shared::cta;" ::: "memory"); }
D void cluster_sync() { ASM("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
D u32 rank() { u32 r; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(r)); return r; }
D void bulk_in(void* to, const void* from, u32 n, u64* b) {
  ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" :: "r"(sa(to)), "l"(from), "r"(n), "r"(sa(b)) : "memory");
}
#if __CUDA_ARCH__ >= 1000
// The bytes are counted on the even block's barrier.
D void pair_tile_in(void* to, const TensorMap* m, int x, int y, u64* b) {
  ASM("cp.async.bulk.tensor.2d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" :: "r"(sa(to)), "l"(m), "r"(x), "r"(y), "r"(sa(b) & ~(1u << 24)) : "memory");
}
template <int G> D void tm_alloc(u32* slot) {
  ASM("tcgen05.alloc.cta_group::%1.sync.aligned.shared::cta.b32 [%0], 32;" :: "r"(sa(slot)), "n"(G) : "memory");
  ASM("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" :: "n"(G) : "memory");
}
template <int G> D void tm_free(u32 at) { ASM("tcgen05.dealloc.cta_group::%1.sync.aligned.b32 %0, 32;" :: "r"(at), "n"(G) : "memory"); }
D void tm_before() { ASM("tcgen05.fence::before_thread_sync;" ::: "memory"); }
D void tm_after() { ASM("tcgen05.fence::after_thread_sync;" ::: "memory"); }
D void tm_sync() { tm_before(); __syncthreads(); tm_after(); }
D u32 tm_ld(u32 at) { u32 v; ASM("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=r"(v) : "r"(at) : "memory"); return v; }
D void tm_wait_ld() { ASM("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
D void tm_commit(u64* b) { ASM("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" :: "r"(sa(b)) : "memory"); }
// f32[128, 16] = f16[128, 16] x f16[16, 16]; K-major, unswizzled.
D void tm_mma(u32 acc, const void* a, const void* b) {
  auto desc = [](const void* p) { return u64(sa(p) >> 4 & 0x3fff) | 8ull << 16 | 16ull << 32 | 1ull << 46; };
  ASM("{ .reg .pred p; setp.ne.u32 p, 0, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }" :: "r"(acc), "l"(desc(a)), "l"(desc(b)), "r"(1u << 4 | 2u << 17 | 8u << 24) : "memory");
}
#endif
