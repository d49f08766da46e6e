// Max pooling.

struct Arguments : Call {
  Tensor<T> input, output;
  Tensor<Index> indices;
};

// In scan order this keeps the first maximum, but the last NaN.
DEVICE bool beats(Wide value, Wide best) { return value > best || value != value; }

// The first tap at or after position 0, of a window that starts at `start`.
DEVICE Int first_real(Int start, Int dilation) { return start < 0 ? dilation - 1 - (-start - 1) % dilation : start; }

#ifdef TILED

// Each input row is reduced along W once, then merged into the output rows that it feeds. Padding reads as the
// lowest value, which beats nothing, so a window of lowest values keeps the index of its first real tap.
KERNEL run(const Arguments a) {
  Cell job;
  if (!a.find_job(job)) return;
  const Cell out = corner_of(job);
  const Int z = out.z * SD - PD, y = out.y * SH - PH, x = out.x * SW - PW;

  Wide best[TH][TW][LANES];
  Int where[TH][TW][LANES];
  UNROLL for (int i = 0; i < TH; i++) UNROLL for (int j = 0; j < TW; j++) EACH_LANE {
    best[i][j][lane] = LOWEST;
    where[i][j][lane] = a.input.flat(first_real(z, DD), first_real(y + i * SH, DH), first_real(x + j * SW, DW));
  }

  UNROLL for (int kd = 0; kd < KD; kd++) UNROLL for (int row = 0; row < ROWS; row++) {
    Wide values[SPAN][LANES];
    Row<FINE_PACK, T>(a.input, {out.n, out.c, z + kd * DD, y + row, out.x * SW}).load<-PW>(values, T(LOWEST));
    const Int row_start = a.input.flat(z + kd * DD, y + row, x);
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

  store_tile<COARSE_PACK>(a.output, out, best);
  if (INDEXED) store_tile<INDEX_PACK>(a.indices, out, where);
}

#else

// One thread per output. It visits real taps only, so a window far larger than the input costs no more than the input.
KERNEL run(const Arguments a) {
  Cell out;
  if (!a.find_job(out)) return;
  const Int z0 = a.depth.start(out.z), y0 = a.height.start(out.y), x0 = a.width.start(out.x);
  const Cell first = {
      out.n, out.c, first_real(z0, a.depth.dilation), first_real(y0, a.height.dilation),
      first_real(x0, a.width.dilation)};
  const Int z_end = least(z0 + a.depth.extent(), a.input.size[D]);
  const Int y_end = least(y0 + a.height.extent(), a.input.size[H]);
  const Int x_end = least(x0 + a.width.extent(), a.input.size[W]);

  Wide best = LOWEST;
  Int where = a.input.flat(first.z, first.y, first.x);
  for (Int z = first.z; z < z_end; z += a.depth.dilation)
    for (Int y = first.y; y < y_end; y += a.height.dilation)
      for (Int x = first.x; x < x_end; x += a.width.dilation) {
        const Wide value = Wide(a.input[{out.n, out.c, z, y, x}]);
        if (beats(value, best)) best = value, where = a.input.flat(z, y, x);
      }
  a.output[out] = T(best);
  if (a.indices.data) a.indices[out] = Index(where);
}

#endif
