// The maximum or MINIMUM of a window, and where it is. Padding beats nothing, so a window that holds nothing but the
// padding's value keeps the position of its first real tap.

struct Arguments : Launch {
  Tensor<T> input, output;
  Tensor<Index> indices;
};

constexpr bool IS_WEIGHTED = false;
DEVICE T padding() { return MINIMUM ? T(Wide(HIGHEST)) : T(Wide(LOWEST)); }

// In scan order this keeps the first of equals, but the last NaN.
DEVICE bool beats(Wide value, Wide best) { return (MINIMUM ? value < best : value > best) || value != value; }

#ifdef TILED

struct Tile {
  const Arguments& args;
  const Cell out;
  Wide best[TH][TW][LANES];
  Int where[TH][TW][LANES];

  DEVICE Tile(const Arguments& args, const Cell& out) : args(args), out(out) {
    const Int z = out.z * SD - PD, y = out.y * SH - PH, x = out.x * SW - PW;
    EACH_OUTPUT {
      best[i][j][lane] = Wide(padding());
      where[i][j][lane] = args.input.flat(first_real(z, DD), first_real(y + i * SH, DH), first_real(x + j * SW, DW));
    }
  }

  DEVICE void start_band(int, int) {}

  // The row is reduced along W once, then merged into the outputs that it feeds.
  DEVICE void add_row(const Wide (&values)[SPAN][LANES], int row, Int z, Int y) {
    const Int row_start = args.input.flat(z, y, out.x * SW - PW);
    UNROLL for (int j = 0; j < TW; j++) EACH_LANE {
      Wide row_best = values[j * SW][lane];
      int column = j * SW;
      UNROLL for (int kw = 1; kw < KW; kw++) {
        const int tap = j * SW + kw * DW;
        if (beats(values[tap][lane], row_best)) row_best = values[tap][lane], column = tap;
      }
      UNROLL for (int i = 0; i < TH; i++)
        if (is_tap(row - i * SH, KH, DH) && beats(row_best, best[i][j][lane]))
          best[i][j][lane] = row_best, where[i][j][lane] = row_start + column;
    }
  }

  DEVICE void finish() const {
    store_tile<COARSE_PACK>(args.output, out, best);
    if (INDEXED) store_tile<INDEX_PACK>(args.indices, out, where);
  }
};

#elif defined(PYRAMID)

using State = T;
struct Run {
  State state;
  int64 position;  // negative if it holds no cell
};

DEVICE Run nothing() { return {padding(), -1}; }
DEVICE Run merged(const Run& earlier, const Run& later) {
  return earlier.position < 0 || beats(Wide(later.state), Wide(earlier.state)) ? later : earlier;
}

DEVICE void finish(const Arguments& args, const Cell& out, const Run& run) {
  args.output[out] = run.state;
  if (args.indices.data) args.indices[out] = Index(run.position);
}

#else

struct Reduction {
  const Arguments& args;
  const Cell out;
  Wide best;
  Int where;

  DEVICE Reduction(const Arguments& args, const Cell& out, const Cell& first)
      : args(args), out(out), best(Wide(padding())), where(args.input.flat(first.z, first.y, first.x)) {}

  DEVICE void add(Wide value, const Cell& at, const Cell&) {
    if (beats(value, best)) best = value, where = args.input.flat(at.z, at.y, at.x);
  }

  DEVICE void finish() const {
    args.output[out] = T(best);
    if (args.indices.data) args.indices[out] = Index(where);
  }
};

#endif
