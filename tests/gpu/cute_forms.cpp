// Prints cute_forms.txt on a host. README.md has the command.

#include <cstdio>
#include <cstring>

#include <cute/tensor.hpp>

#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>

using namespace cute;

template <class Numbers> void print_numbers(Numbers numbers) {
  const char* before = "(";
  for_each(flatten_to_tuple(numbers), [&](auto number) {
    std::printf("%s%lld", before, static_cast<long long>(number));
    before = ",";
  });
  std::printf(")");
}

template <class Mode> void print_mode(Mode mode) {
  std::printf(" ");
  print_numbers(coalesce(mode).shape());
  std::printf(":");
  print_numbers(coalesce(mode).stride());
}

template <class First, class Second> void print_modes(First first, Second second) {
  print_mode(first);
  print_mode(second);
  std::printf("\n");
}

template <class Fragment, class Atom> auto atom_of(Atom shape) {
  return get<0>(make_tensor<Fragment>(make_shape(shape, _1{}, _1{})).layout());
}

template <class Element, int M> void metadata() {
  constexpr int bits = sizeof_bits_v<Element>, K = 512 / bits;
  auto atom = atom_of<UMMA::tmem_e_frg_ws<Element>>(Shape<Int<M>, Int<K>>{});
  auto modes = composition(atom, Layout<Shape<Int<M>, Int<K>, Int<128 / M>>>{});
  std::printf("ews.%d.%d", bits, M);
  print_modes(select<0, 2>(modes), get<1>(modes));
}

template <int M> void weight_stationary() {
  auto d = atom_of<UMMA::tmem_frg_ws_1sm<float>>(Shape<Int<M>, _128>{});
  std::printf("dws.%d", M);
  print_modes(get<0>(d), get<1>(d));
  metadata<tfloat32_t, M>();
  metadata<half_t, M>();
  metadata<uint8_t, M>();
  std::printf("convolution.%d", M);
  for (auto mask : UMMA::make_column_zero_mask<int, 3, M, 128>(20, 0, 1)) {
    unsigned long long bits;
    std::memcpy(&bits, mask.uri, sizeof bits);
    std::printf(" %llu", bits);
  }
  std::printf("\n");
}

// The shape with which sm103_blockscaled_mma_warpspecialized.hpp steps through the scales.
template <int Lines> void scales_of_k96() {
  auto shape = make_shape(make_shape(Shape<_32, Int<Lines / 32>>{}, Shape<_16, _1>{}), _1{}, _12{});
  auto layout = make_tensor<UMMA::tmem_sf_frg<float_ue4m3_t, 16, 1, false>>(shape).layout();
  std::printf("sf96.%d", Lines);
  print_modes(get<0, 0>(layout), get<2>(layout));
}

int main() {
  weight_stationary<32>();
  weight_stationary<64>();
  weight_stationary<128>();
  scales_of_k96<128>();
  scales_of_k96<256>();
  using Refill = Copy_Traits<SM100_UTCCP_4dp256bit_1cta>;
  std::printf("cp.4x256b");
  print_modes(Refill::SrcLayout{}, Refill::ValID{});
}
