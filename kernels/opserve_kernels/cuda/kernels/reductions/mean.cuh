// The mean of a window: its sum over its divisor. The general kernel sums in 64 bits, so that a large window loses
// nothing. A tile has few taps, and sums in 32 if it can.

struct Arguments : Launch {
  Tensor<T> input, output;
  Tensor<Index> indices;  // absent
};

constexpr bool IS_WEIGHTED = false, IS_INTEGER = Wide(0.5) == 0;
DEVICE T padding() { return T(0.f); }

template <bool FIRST, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };
using LongSum = Either<IS_INTEGER, int64, float64>::Type;

template <class Sum> DEVICE T mean_of(const Arguments& args, Sum sum, const Cell& out) {
  const int64 divisor = divisor_of(args, out);
  if constexpr (IS_INTEGER) {
    // To the nearest, ties to even. A divisor that a narrow sum's type cannot hold gives 0 either way.
    const int64 magnitude = most(divisor, -divisor);
    const Sum by = sizeof(Sum) == 4 ? least(magnitude, 0x7fffffffLL) : magnitude, number = most(sum, -sum);
    const Sum quotient = number / by, rest = number - quotient * by;
    const Sum rounded = quotient + (rest > by - rest || (rest == by - rest && quotient % 2));
    return T(least(most((sum < 0) == (divisor < 0) ? rounded : -rounded, Sum(LOWEST)), Sum(HIGHEST)));
  } else {
    return T(Wide(sum / Sum(divisor)));
  }
}

#ifdef TILED

struct Tile {
  using Sum = Either<IS_INTEGER && (sizeof(T) > 2), int64, Wide>::Type;
  const Arguments& args;
  const Cell out;
  Sum sums[TH][TW][LANES] = {};

  DEVICE Tile(const Arguments& args, const Cell& out) : args(args), out(out) {}
  DEVICE void start_band(int, int) {}

  // The row is summed along W once, then added to the outputs that it feeds.
  DEVICE void add_row(const Wide (&values)[SPAN][LANES], int row, Int, Int) {
    UNROLL for (int j = 0; j < TW; j++) EACH_LANE {
      Sum row_sum = values[j * SW][lane];
      UNROLL for (int kw = 1; kw < KW; kw++) row_sum += values[j * SW + kw][lane];
      UNROLL for (int i = 0; i < TH; i++) if (is_tap(row - i * SH, KH, 1)) sums[i][j][lane] += row_sum;
    }
  }

  DEVICE void finish() const {
    T means[TH][TW][LANES];
    EACH_OUTPUT means[i][j][lane] = mean_of(args, sums[i][j][lane], {0, 0, out.z, out.y + i, out.x + j});
    store_tile<COARSE_PACK>(args.output, out, means);
  }
};

#elif defined(PYRAMID)

using State = LongSum;
struct Run {
  State state;
  int64 position;  // unused
};

DEVICE Run nothing() { return {}; }
DEVICE Run merged(const Run& earlier, const Run& later) { return {earlier.state + later.state}; }
DEVICE void finish(const Arguments& args, const Cell& out, const Run& run) {
  args.output[out] = mean_of(args, run.state, out);
}

#else

struct Reduction {
  const Arguments& args;
  const Cell out;
  LongSum sum = 0;

  DEVICE Reduction(const Arguments& args, const Cell& out, const Cell&) : args(args), out(out) {}
  DEVICE void add(Wide value, const Cell&, const Cell&) { sum += value; }
  DEVICE void finish() const { args.output[out] = mean_of(args, sum, out); }
};

#endif
