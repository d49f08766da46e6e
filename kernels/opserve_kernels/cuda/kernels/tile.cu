// This kernel pools a tile of windows in registers:
//
//   for each row under the tile: load it; merge it along each column of windows; add that to the windows that hold it

using Arguments = Pooling;

DEVICE void work(const Arguments& args, const Cell& thread) {
  const Cell out = corner_of(thread);
  const Int z = out.z * SD - PD, y = out.y * SH - PH, x = out.x * SW - PW;
  Summary totals[TH][TW][LANES];
  EACH_OUTPUT totals[i][j][lane] = {
      lift(neutral()), args.input.flat(first_real(z, DD), first_real(y + i * SH, DH), first_real(x + j * SW, DW))};

  UNROLL for (int kd = 0; kd < KD; kd++) UNROLL for (int row = 0; row < ROWS; row++) {
    Wide cells[SPAN][LANES];
    load_span(args, args.input, {out.n, out.c, z + kd * DD, y + row, out.x * SW}, cells, T(neutral()));
    const Int row_start = args.input.flat(z + kd * DD, y + row, x);
    UNROLL for (int j = 0; j < TW; j++) EACH_LANE {
      Summary part = {lift(cells[j * SW][lane]), j * SW};
      UNROLL for (int kw = 1; kw < KW; kw++) part.add({lift(cells[j * SW + kw * DW][lane]), j * SW + kw * DW});
      part.position += row_start;
      UNROLL for (int i = 0; i < TH; i++) if (is_tap(row - i * SH, KH, DH)) totals[i][j][lane].add(part);
    }
  }

  decltype(finish(State(), 1)) results[TH][TW][LANES];
  Int positions[TH][TW][LANES];
  EACH_OUTPUT {
    results[i][j][lane] = finish(totals[i][j][lane].state, args.divisor_of({0, 0, out.z, out.y + i, out.x + j}));
    positions[i][j][lane] = totals[i][j][lane].position;
  }
  store_tile<COARSE_PACK>(args.output, out, results);
  if (INDEXED) store_tile<INDEX_PACK>(args.indices, out, positions);
}
