// Prints cute_swizzles.txt. It needs no GPU:
//   g++ -std=c++17 -I CUTLASS/include -I CUDA/include -I CUDA/include/cccl cute_swizzles.cpp && ./a.out

#include <cstdio>
#include <cute/tensor.hpp>

#include <cute/atom/copy_traits_sm90_tma_swizzle.hpp>
#include <cute/atom/mma_traits_sm100.hpp>

using namespace cute;

// An atom of bytes whose contiguous mode is `Row`.
template <int Row, class Atom>
void print_atom(Atom atom) {
  auto swizzle = get_swizzle_portion(atom);
  auto plain = get_nonswizzle_portion(atom);
  int span = size<Row>(plain), rows = size<1 - Row>(plain);
  std::printf("%d %d", span, 16 << int(detail::get_tma_swizzle_base(swizzle)));
  for (int row = 0; row < rows; ++row) {
    for (int byte = 0; byte < span; byte += 16) {
      std::printf(" %d", int(swizzle(Row ? plain(row, byte) : plain(byte, row))));
    }
  }
  std::printf("\n");
}

int main() {
  std::printf("# Span, atom, and then the address of each 16 bytes of the atom, row after row.\n");
  print_atom<1>(UMMA::Layout_K_INTER_Atom<uint8_t>{});
  print_atom<1>(UMMA::Layout_K_SW32_Atom<uint8_t>{});
  print_atom<1>(UMMA::Layout_K_SW64_Atom<uint8_t>{});
  print_atom<1>(UMMA::Layout_K_SW128_Atom<uint8_t>{});
  print_atom<0>(UMMA::Layout_MN_SW128_32B_Atom<uint8_t>{});
}
