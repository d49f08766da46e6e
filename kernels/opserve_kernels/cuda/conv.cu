// Depthwise convolution. Padding is multiplied as zeros, so a weight that is not finite gives NaN there.

struct Arguments : Call {
  Tensor<T> input, output, weight, bias;
};

DEVICE Wide bias_of(const Arguments& a, Int channel) {
  return a.bias.data ? Wide(a.bias[a.bias.plane(0, channel)]) : 0;
}

#ifdef TILED

KERNEL run(const Arguments a) {
  Cell job;
  if (!a.find_job(job)) return;
  const Cell out = corner_of(job);
  const Int channel = a.multiplier.quotient(out.c);

  Wide sums[TH][TW][LANES];
  EACH_LANE {
    const Wide bias = bias_of(a, out.c + lane);
    UNROLL for (int i = 0; i < TH; i++) UNROLL for (int j = 0; j < TW; j++) sums[i][j][lane] = bias;
  }

  ROLLED for (int kd = 0; kd < KD; kd++) ROLLED for (int top = 0; top < KH; top += BAND) {
    Wide taps[BAND][KW][LANES];
    load_band(a.weight, out.c, kd, top, taps);
    const Int z = out.z * SD - PD + kd * DD, y = out.y * SH - PH + top * DH;
    UNROLL for (int row = 0; row < ROWS; row++) {
      Wide values[SPAN][LANES];
      Row<FINE_PACK, T>(a.input, {out.n, channel, z, y + row, out.x * SW}).load<-PW>(values, T(0.f));
      UNROLL for (int i = 0; i < TH; i++) if (is_tap(row - i * SH, BAND, DH))
        UNROLL for (int kw = 0; kw < KW; kw++) UNROLL for (int j = 0; j < TW; j++) EACH_LANE
          sums[i][j][lane] += values[j * SW + kw * DW][lane] * taps[(row - i * SH) / DH][kw][lane];
    }
  }
  store_tile<COARSE_PACK>(a.output, out, sums);
}

#else

// One thread per output.
KERNEL run(const Arguments a) {
  Cell out;
  if (!a.find_job(out)) return;
  const Int channel = a.multiplier.quotient(out.c);
  Wide sum = bias_of(a, out.c);
  for (Int kd = 0; kd < a.depth.kernel; kd++)
    for (Int kh = 0; kh < a.height.kernel; kh++)
      for (Int kw = 0; kw < a.width.kernel; kw++) {
        const Cell at = {
            out.n, channel, a.depth.tap(out.z, kd), a.height.tap(out.y, kh), a.width.tap(out.x, kw)};
        sum += (a.input.has(at) ? Wide(a.input[at]) : 0) * Wide(a.weight[{0, out.c, kd, kh, kw}]);
      }
  a.output[out] = T(sum);
}

#endif
