// Prints cute_layouts.txt. README.md has the command.

#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm90_gmma_sparse.hpp>

using namespace cute;

// A layout maps a thread and one of its values to `row + rows * column`.
template <class Layout>
void show(const char* atom, const char* matrix, int rows, Layout map) {
  std::printf("%s %s %d ", atom, matrix, rows);
  print(flatten(layout<0>(map)));
  std::printf(" ");
  print(flatten(layout<1>(map)));
  std::printf("\n");
}

template <class Op>
void dense(const char* atom) {
  using Traits = MMA_Traits<Op>;
  int rows = size<0>(typename Traits::Shape_MNK{});
  show(atom, "a", rows, typename Traits::ALayout{});
  show(atom, "b", 8, typename Traits::BLayout{});
  show(atom, "c", rows, typename Traits::CLayout{});
}

int main() {
  dense<SM70_8x8x4_F16F16F16F16_TN>("m8n8k4.row.col.f16");
  dense<SM70_8x8x4_F32F16F16F32_NT>("m8n8k4.col.row.f32");
  dense<SM80_8x8x4_F64F64F64F64_TN>("m8n8k4.64");
  dense<SM80_8x8x16_S32S8S8S32_TN>("m8n8k16.8");
  dense<SM80_8x8x32_S32S4S4S32_TN>("m8n8k32.4");
  dense<SM80_8x8x128_S32U1U1S32_TN_XORPOPC>("m8n8k128.1");
  dense<SM90_16x8x4_F64F64F64F64_TN>("m16n8k4.64");
  dense<SM90_16x8x8_F64F64F64F64_TN>("m16n8k8.64");
  dense<SM90_16x8x16_F64F64F64F64_TN>("m16n8k16.64");
  dense<SM80_16x8x4_F32TF32TF32F32_TN>("m16n8k4.32");
  dense<SM80_16x8x8_F32TF32TF32F32_TN>("m16n8k8.32");
  dense<SM80_16x8x8_F32F16F16F32_TN>("m16n8k8.16");
  dense<SM80_16x8x16_F32F16F16F32_TN>("m16n8k16.16");
  dense<SM80_16x8x16_S32S8S8S32_TN>("m16n8k16.8");
  dense<SM80_16x8x32_S32S8S8S32_TN>("m16n8k32.8");
  dense<SM80_16x8x32_S32S4S4S32_TN>("m16n8k32.4");
  dense<SM80_16x8x64_S32S4S4S32_TN>("m16n8k64.4");
  dense<SM80_16x8x128_S32U1U1S32_TN_XORPOPC>("m16n8k128.1");
  dense<SM80_16x8x256_S32U1U1S32_TN_XORPOPC>("m16n8k256.1");

  using Fp4 = float_e2m1_t;
  using Scaled = MMA_Traits<SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<Fp4, Fp4, float, float_ue8m0_t, 32>>;
  show("scales", "a", 16, Scaled::SFALayout{});
  show("scales", "b", 8, Scaled::SFBLayout{});

  using Bytes = MMA_Traits<SM120::SPARSE::SM120_SPARSE_16x8x64_TN<float_e4m3_t, float_e4m3_t, float>>;
  using Nibbles = MMA_Traits<
      SM120::BLOCKSCALED::SPARSE::SM120_SPARSE_16x8x128_TN_VS<Fp4, Fp4, float, float_ue8m0_t, 64>>;
  show("m16n8k64.8", "b", 8, Bytes::BLayout{});
  show("m16n8k64.8", "e", 16, Bytes::ELayout{});
  show("m16n8k128.4", "b", 8, Nibbles::BLayout{});
  show("m16n8k128.4", "e", 16, Nibbles::ELayout{});

  show("m64k8.32", "a", 64, GMMA::ALayout_64x8{});
  show("m64k16.16", "a", 64, GMMA::ALayout_64x16{});
  show("m64k32.8", "a", 64, GMMA::ALayout_64x32{});
  show("m64k16.32", "e", 64, GMMA::ELayout_64x16{});
  show("m64k32.16", "e", 64, GMMA::ELayout_64x32{});
  show("m64k64.8", "e", 64, GMMA::ELayout_64x64{});
  show("m64n16", "c", 64, GMMA::CLayout_64x16{});
}
