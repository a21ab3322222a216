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

// On the host CUTLASS leaves the address 0, and prints a complaint.
template <gmma::Major kMajor, int kMn, typename Tile>
uint64_t DescriptorOf(const Tile& tile, int mn, int k) {
  const auto operand =
      cute::local_tile(tile, cute::Shape<cute::Int<kMn>, cute::_16>(),
                       cute::make_coord(mn / kMn, k / 16));
  const auto* start = cute::raw_pointer_cast(operand.data());
  return uint64_t{gmma::make_gmma_desc<kMajor>(operand)} +
         (start - tile_memory) * sizeof(Element) / 16;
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

Place PlaceOfSum(int thread, int i) {
  return Unflatten(gmma::CLayout_64x128()(thread, i));
}

Place PlaceInLeftOperand(int thread, int i) {
  return Unflatten(gmma::ALayout_64x16()(thread, i));
}

}  // namespace lockstep::cutlass_layouts
