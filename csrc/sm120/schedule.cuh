// Which output tile has which index. A tile lies in one group and takes all of K.
#pragma once

#include <cute/numeric/math.hpp>

#include "problem.h"

namespace sm120 {

struct Tile {
  int group;
  int row, num_rows;
  int column;
};

template <int kRows, int kColumns>
class Schedule {
 public:
  CUTE_HOST_DEVICE explicit Schedule(const Problem& problem) : p_(problem) {}

  // A bound, since the groups' sizes are known only on the device.
  int max_num_tiles() const {
    return (ceil_div(p_.m, kRows) + p_.num_groups - 1) * ceil_div(p_.n, kColumns);
  }

  // False once the tiles have run out. `index` must not decrease between calls.
  CUTE_HOST_DEVICE bool find(int index, Tile& tile) {
    const int width = ceil_div(p_.n, kColumns);
    if (!seek(index / width)) return false;
    // Down a band, then across: tiles that run together share both operands in L2.
    index -= tile_rows_before_ * width;
    const int band = index / (kBand * width) * kBand;
    const int height = cute::min(int{kBand}, tile_rows(group_) - band);
    index -= band * width;
    tile.group = group_;
    tile.row = start(group_) + (band + index % height) * kRows;
    tile.num_rows = cute::min(int{kRows}, start(group_ + 1) - tile.row);
    tile.column = index / height * kColumns;
    return true;
  }

 private:
  static constexpr int kBand = 8;
  static constexpr int kStride = 8;

  CUTE_HOST_DEVICE static int ceil_div(int a, int b) { return (a + b - 1) / b; }

  // Clamped, because the host cannot check the offsets without waiting for the device.
  CUTE_HOST_DEVICE int start(int group) const {
    if (!p_.offsets) return group ? p_.m : 0;
    return cute::min(cute::max(p_.offsets[group], 0), p_.m);
  }

  CUTE_HOST_DEVICE int tile_rows(int group) const {
    return ceil_div(cute::max(start(group + 1) - start(group), 0), kRows);
  }

  // Pass over groups, `kCount` at a time, while they end at or before `tile_row`.
  template <int kCount>
  CUTE_HOST_DEVICE void skip(int tile_row) {
    CUTE_NO_UNROLL
    for (; group_ + kCount <= p_.num_groups; group_ += kCount) {
      int end = tile_rows_before_;
      CUTE_UNROLL
      for (int i = 0; i < kCount; ++i) end += tile_rows(group_ + i);
      if (end > tile_row) return;
      tile_rows_before_ = end;
    }
  }

  CUTE_HOST_DEVICE bool seek(int tile_row) {
    // While decoding, most experts have no rows. Skipping several at a time lets the
    // reads of their offsets overlap.
    skip<kStride>(tile_row);
    skip<1>(tile_row);
    return group_ < p_.num_groups;
  }

  const Problem& p_;
  int group_ = 0;
  int tile_rows_before_ = 0;
};

}  // namespace sm120
