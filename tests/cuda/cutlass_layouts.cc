#include "tests/cuda/cutlass_layouts.h"

#include <cute/tensor.hpp>
// It relies on the header above.
#include <cute/atom/mma_traits_sm90_gmma.hpp>

namespace lockstep::cutlass_layouts {
namespace {

namespace gmma = cute::SM90::GMMA;
using Element = cute::bfloat16_t;
using Square = cute::Shape<cute::Int<kSide>, cute::Int<kSide>>;

alignas(1024) Element tile_memory[kSide * kSide];

// Indexed by (row, col).
auto KMajorTile() {
  return cute::make_tensor(
      cute::make_smem_ptr(tile_memory),
      cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Element>(), Square()));
}

// The same memory, indexed by (col, row).
auto MnMajorTile() {
  return cute::make_tensor(
      cute::make_smem_ptr(tile_memory),
      cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<Element>(), Square(),
                          cute::Step<cute::_2, cute::_1>()));
}

// Indexed by (row, col).
auto Fp8Tile() {
  using Fp8 = cute::float_e4m3_t;
  return cute::make_tensor(
      cute::make_smem_ptr(reinterpret_cast<Fp8*>(tile_memory)),
      cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Fp8>(), Square()));
}

// 64 rows of K, indexed by (col, k).
auto ShallowTile() {
  return cute::make_tensor(
      cute::make_smem_ptr(tile_memory),
      cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<Element>(),
                          cute::Shape<cute::Int<kSide>, cute::_64>(),
                          cute::Step<cute::_2, cute::_1>()));
}

int BytesTo(const void* element) {
  return static_cast<int>(static_cast<const char*>(element) -
                          reinterpret_cast<const char*>(tile_memory));
}

// On the host CUTLASS leaves the address 0, and prints a complaint.
template <gmma::Major kMajor, int kMn, int kDepth = 16, typename Tile>
uint64_t DescriptorOf(const Tile& tile, int mn, int k) {
  const auto operand =
      cute::local_tile(tile, cute::Shape<cute::Int<kMn>, cute::Int<kDepth>>(),
                       cute::make_coord(mn / kMn, k / kDepth));
  return uint64_t{gmma::make_gmma_desc<kMajor>(operand)} +
         BytesTo(cute::raw_pointer_cast(operand.data())) / 16;
}

Place Unflatten(int index) { return {index % 64, index / 64}; }

}  // namespace

int OffsetInTile(int row, int col) {
  const Element* element = &KMajorTile()(row, col);
  return element == &MnMajorTile()(col, row)
             ? static_cast<int>(element - tile_memory)
             : -1;
}

uint64_t KMajorDescriptor(int row, int col) {
  return DescriptorOf<gmma::Major::K, 64>(KMajorTile(), row, col);
}

uint64_t MnMajorDescriptor(int row, int col) {
  return DescriptorOf<gmma::Major::MN, kSide>(MnMajorTile(), col, row);
}

uint64_t NarrowMnMajorDescriptor(int row, int col) {
  return DescriptorOf<gmma::Major::MN, 64>(MnMajorTile(), col, row);
}

uint64_t InterleavedDescriptor(int half, int pair) {
  const auto tile = KMajorTile();
  // Rows as (row in its run, which half, which run).
  const auto runs = cute::composition(
      tile, cute::make_tile(
                cute::Layout<cute::Shape<cute::_8, cute::_8, cute::_2>,
                             cute::Stride<cute::_1, cute::_16, cute::_8>>(),
                cute::Layout<cute::_64>()));
  return DescriptorOf<gmma::Major::K, 64>(runs, 64 * half, pair);
}

uint64_t Fp8Descriptor(int pair) {
  return DescriptorOf<gmma::Major::K, kSide, 32>(Fp8Tile(), 0, 2 * pair);
}

uint64_t ShallowMnMajorDescriptor(int k) {
  return DescriptorOf<gmma::Major::MN, kSide>(ShallowTile(), 0, k);
}

int OffsetInFp8Tile(int row, int col) { return BytesTo(&Fp8Tile()(row, col)); }

int OffsetInShallowTile(int k, int col) {
  return BytesTo(&ShallowTile()(col, k));
}

Place PlaceOfSum(int thread, int i) {
  return Unflatten(gmma::CLayout_64x128()(thread, i));
}

Place PlaceInLeftOperand(int thread, int i) {
  return Unflatten(gmma::ALayout_64x16()(thread, i));
}

}  // namespace lockstep::cutlass_layouts
