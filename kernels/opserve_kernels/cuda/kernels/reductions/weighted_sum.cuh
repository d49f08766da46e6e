// Depthwise convolution. Padding is multiplied as zeros, so a weight that is not finite gives NaN there.

struct Arguments : Launch {
  Tensor<T> input, output, weight, bias;
};

constexpr bool IS_WEIGHTED = true;
DEVICE T padding() { return T(0.f); }

DEVICE Wide bias_of(const Arguments& args, Int channel) {
  return args.bias.data ? Wide(args.bias[args.bias.plane(0, channel)]) : 0;
}

#ifdef TILED

struct Tile {
  const Arguments& args;
  const Cell out;
  Wide sums[TH][TW][LANES], weights[BAND][KW][LANES];

  DEVICE Tile(const Arguments& args, const Cell& out) : args(args), out(out) {
    Wide bias[LANES];
    EACH_LANE bias[lane] = bias_of(args, out.c + lane);
    EACH_OUTPUT sums[i][j][lane] = bias[lane];
  }

  DEVICE void start_band(int kd, int top) { load_band(args.weight, out.c, kd, top, weights); }

  DEVICE void add_row(const Wide (&values)[SPAN][LANES], int row, Int, Int) {
    UNROLL for (int i = 0; i < TH; i++) if (is_tap(row - i * SH, BAND, DH))
      UNROLL for (int kw = 0; kw < KW; kw++) UNROLL for (int j = 0; j < TW; j++) EACH_LANE
        sums[i][j][lane] += values[j * SW + kw * DW][lane] * weights[(row - i * SH) / DH][kw][lane];
  }

  DEVICE void finish() const { store_tile<COARSE_PACK>(args.output, out, sums); }
};

#else

struct Reduction {
  const Arguments& args;
  const Cell out;
  Wide sum;

  DEVICE Reduction(const Arguments& args, const Cell& out, const Cell&)
      : args(args), out(out), sum(bias_of(args, out.c)) {}

  DEVICE void add(Wide value, const Cell&, const Cell& tap) { sum += value * Wide(args.weight[tap]); }
  DEVICE void finish() const { args.output[out] = T(sum); }
};

#endif
