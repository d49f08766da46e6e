// This tile sends each window's value to the cell that its index names, for unpooling or pooling's backward (ADD).
//
// An index is only ever compared, never used as an address. A thread gathers its own cells from the windows over
// them in row-major order, so the target is written once and the last duplicate wins. An index that is not a tap of
// its own window would be missed, so it raises the flag, and the host runs the general kernels instead.

struct Arguments : Launch {
  Tensor<T> target, values;
  Tensor<Index> indices;
  Tensor<int32> flag;
};

// Returns an index as an Int or, if it does not fit, -1, which matches no cell.
struct Position {
  Int flat;
  Position() = default;
  DEVICE explicit Position(Index index) : flat(Int(index) == index ? Int(index) : -1) {}
};

DEVICE bool is_real_tap(const Tensor<T>& target, Int flat, Int z, Int y, Int x) {
  bool found = false;
  UNROLL for (int kd = 0; kd < KD; kd++) UNROLL for (int kh = 0; kh < KH; kh++) UNROLL for (int kw = 0; kw < KW; kw++) {
    const Cell tap = {0, 0, z * SD - PD + kd * DD, y * SH - PH + kh * DH, x * SW - PW + kw * DW};
    found |= target.has(tap) & (flat == target.flat(tap.z, tap.y, tap.x));
  }
  return found;
}

DEVICE bool own_windows_hold_their_indices(const Arguments& args, const Cell& first) {
  if (first.z % SD) return true;  // The window's first slice checks it.
  bool held = true;
  UNROLL for (int i = 0; i < TH; i++) {
    const Row<INDEX_PACK, Index> row(args.indices, {first.n, first.c, first.z / SD, first.y + i, first.x});
    Position indices[TW][LANES];
    row.load<0>(indices, -1);
    UNROLL for (int j = 0; j < TW; j++) EACH_LANE
      held &= !row.has(j) | is_real_tap(args.target, indices[j][lane].flat, first.z / SD, first.y + i, first.x + j);
  }
  return held;
}

DEVICE void work(const Arguments& args, const Cell& thread) {
  const Cell first = corner_of(thread);
  const Cell own = {first.n, first.c, first.z, first.y * SH, first.x * SW};

  Wide cells[OWN_ROWS][OWN_COLUMNS][LANES] = {};
  UNROLL for (int kd = KD - 1; kd >= 0; kd--) {
    Int z;
    if (!window_over(first.z, kd, z)) continue;
    UNROLL for (int row = TOP; row <= BOTTOM; row++) {
      const Cell windows = {first.n, first.c, z, first.y + row, first.x};
      Wide values[REACHING][LANES];
      Position indices[REACHING][LANES];
      Row<COARSE_PACK, T>(args.values, windows).load<LEFT>(values, T(0.f));
      Row<INDEX_PACK, Index>(args.indices, windows).load<LEFT>(indices, -1);
      UNROLL for (int i = 0; i < OWN_ROWS; i++) if (is_tap(i + PH - row * SH, KH, DH))
        UNROLL for (int column = 0; column < REACHING; column++) UNROLL for (int kw = 0; kw < KW; kw++) {
          const int j = (LEFT + column) * SW - PW + kw * DW;
          if (j >= 0 && j < OWN_COLUMNS) EACH_LANE {
            if (indices[column][lane].flat == args.target.flat(own.z, own.y + i, own.x + j))
              cells[i][j][lane] = ADD ? cells[i][j][lane] + values[column][lane] : values[column][lane];
          }
        }
    }
  }

  const bool held = own_windows_hold_their_indices(args, first);
  store_tile<FINE_PACK>(args.target, own, cells);
  if (!held) args.flag[0] = 1;
}
