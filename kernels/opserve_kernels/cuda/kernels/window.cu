// The one kernel for every operator with a window. Its reduction comes before it, and defines:
//
//   Arguments     with `input` and `output` among its tensors
//   IS_WEIGHTED   whether taps over padding count too
//   padding()     what a cell outside the input reads as
//   Tile          a thread's block of outputs, which is given a row of the input at a time
//   Reduction     one output, which is given a tap at a time

DEVICE Int input_channel(const Arguments& args, Int output_channel) {
  return IS_WEIGHTED ? args.multiplier.quotient(output_channel) : output_channel;
}

#ifdef TILED

constexpr int UNROLLED_SLICES = IS_WEIGHTED ? 1 : KD;  // each slice's weights need registers

KERNEL run(const Arguments args) {
  Cell thread;
  if (!args.find_thread(thread)) return;
  const Cell out = corner_of(thread);
  const Int channel = input_channel(args, out.c);

  Tile tile(args, out);
  _Pragma("unroll (UNROLLED_SLICES)") for (int kd = 0; kd < KD; kd++)
    ROLLED for (int top = 0; top < KH; top += BAND) {
      tile.start_band(kd, top);
      const Int z = out.z * SD - PD + kd * DD, y = out.y * SH - PH + top * DH;
      UNROLL for (int row = 0; row < ROWS; row++) {
        Wide values[SPAN][LANES];
        load_span(args, args.input, {out.n, channel, z, y + row, out.x * SW}, values, padding());
        tile.add_row(values, row, z, y + row);
      }
    }
  tile.finish();
}

#else

// The positions that one window visits along an axis. Without weights those are its real taps alone, so a window far
// larger than the input costs no more than the input.
struct Visited {
  Int first, end, step;

  DEVICE Visited(const Window& window, Int out)
      : first(window.start(out)), end(first + window.extent()), step(window.dilation) {
    if (IS_WEIGHTED) return;
    first = window.is_uneven() ? window.real_start(out) : first_real(first, step);
    end = window.real_end(out);
  }
};

// One thread per output.
KERNEL run(const Arguments args) {
  Cell out;
  if (!args.find_thread(out)) return;
  const Visited depth(args.depth, out.z), height(args.height, out.y), width(args.width, out.x);

  Cell at = {out.n, input_channel(args, out.c), depth.first, height.first, width.first}, tap = {0, out.c};
  Reduction reduction(args, out, at);
  for (at.z = depth.first, tap.z = 0; at.z < depth.end; at.z += depth.step, tap.z++)
    for (at.y = height.first, tap.y = 0; at.y < height.end; at.y += height.step, tap.y++)
      for (at.x = width.first, tap.x = 0; at.x < width.end; at.x += width.step, tap.x++) {
        const Cell cell = args.copied_cell(at);
        reduction.add(Wide(!IS_WEIGHTED || args.input.has(cell) ? args.input[cell] : padding()), at, tap);
      }
  reduction.finish();
}

#endif
