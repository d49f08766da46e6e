// This kernel is depthwise convolution. Padding is multiplied as zeros, so a weight that is not finite gives NaN there.
//
//   output[o] = bias + the sum over the taps k of input[o * stride - padding + k * dilation] * weight[k]

// Rounds a sum to the result's type, with ties to even. An integer saturates, and NaN gives it 0.
#if CONVERTS
DEVICE Result storable(Wide sum) { return rounded_to<Result>(sum); }
#else
DEVICE Wide storable(Wide sum) {
  constexpr Wide NO_FRACTION = 0x1.8p23f;  // A float32 this large has no bits left for one.
  if (!IS_INTEGER) return sum;
  return sum == sum ? least(most(sum, Wide(LOWEST)), Wide(HIGHEST)) + NO_FRACTION - NO_FRACTION : 0;
}
#endif

struct Arguments : Launch {
  Tensor<T> input;
  Tensor<Result> output;
  Tensor<Either<IS_INTEGER, float32, T>> weight, bias;

  DEVICE Wide bias_of(Int channel) const { return bias.data ? Wide(bias[bias.plane(0, channel)]) : 0; }
};

#ifdef TILED

DEVICE void work(const Arguments& args, const Cell& thread) {
  const Cell out = corner_of(thread);
  const Int channel = args.multiplier.quotient(out.c);
  Wide sums[TH][TW][LANES], bias[LANES], weights[BAND][KW][LANES], cells[SPAN][LANES];
  EACH_LANE bias[lane] = args.bias_of(out.c + lane);
  EACH_OUTPUT sums[i][j][lane] = bias[lane];
  ROLLED for (int kd = 0; kd < KD; kd++) ROLLED for (int top = 0; top < KH; top += BAND) {  // Weights need registers.
    load_band(args.weight, out.c, kd, top, weights);
    const Int z = out.z * SD - PD + kd * DD, y = out.y * SH - PH + top * DH;
    UNROLL for (int row = 0; row < ROWS; row++) {
      load_span(args, args.input, {out.n, channel, z, y + row, out.x * SW}, cells, T(0.f));
      UNROLL for (int i = 0; i < TH; i++) if (is_tap(row - i * SH, BAND, DH))
        UNROLL for (int kw = 0; kw < KW; kw++) UNROLL for (int j = 0; j < TW; j++) EACH_LANE
          sums[i][j][lane] += cells[j * SW + kw * DW][lane] * weights[(row - i * SH) / DH][kw][lane];
    }
  }
  decltype(storable(0)) results[TH][TW][LANES];
  EACH_OUTPUT results[i][j][lane] = storable(sums[i][j][lane]);
  store_tile<COARSE_PACK>(args.output, out, results);
}

#else

DEVICE void work(const Arguments& args, const Cell& out) {
  Wide sum = args.bias_of(out.c);
  for (Cell tap = {0, out.c}; tap.z < args.depth.kernel; tap.z++)
    for (tap.y = 0; tap.y < args.height.kernel; tap.y++)
      for (tap.x = 0; tap.x < args.width.kernel; tap.x++)
        sum += args.input.or_zero(args.cell_under(out, tap)) * Wide(args.weight[tap]);
  args.output[out] = Result(storable(sum));
}

#endif
