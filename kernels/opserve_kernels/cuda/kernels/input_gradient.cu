// This kernel gives a convolution's input gradient. Each cell gathers from its windows, so no two threads share a sum.
// A tap that reaches no window is skipped, not multiplied by zero: its weight may be infinite.
//
//   grad_input[i] = the sum of grad_output[o] * weight[k], wherever tap k of window o lies on i

struct Arguments : Launch {
  Tensor<Result> grad_input;  // It is wider than T where unpad.cu has still to add to it.
  Tensor<T> grad_output, weight;
};

#ifdef TILED

DEVICE void work(const Arguments& args, const Cell& thread) {
  const Cell first = corner_of(thread);
  const Int copies = args.multiplier.value;

  Wide sums[OWN_ROWS][OWN_COLUMNS][LANES] = {};
  ROLLED for (Int channel = first.c * copies; channel < (first.c + 1) * copies; channel++)
    ROLLED for (int kd = 0; kd < KD; kd++) {
      Int z;
      if (!window_over(first.z, kd, z)) continue;
      Wide taps[KH][KW][LANES];
      load_band(args.weight, channel, kd, 0, taps);
      UNROLL for (int row = TOP; row <= BOTTOM; row++) {
        const Row<COARSE_PACK, T> windows(args.grad_output, {first.n, channel, z, first.y + row, first.x});
        Wide values[REACHING][LANES];
        windows.load<LEFT>(values, T(0.f));
        UNROLL for (int i = 0; i < OWN_ROWS; i++) if (is_tap(i + PH - row * SH, KH, DH))
          UNROLL for (int column = 0; column < REACHING; column++) UNROLL for (int kw = 0; kw < KW; kw++) {
            const int j = (LEFT + column) * SW - PW + kw * DW;
            if (j >= 0 && j < OWN_COLUMNS && windows.has(LEFT + column))
              EACH_LANE sums[i][j][lane] += values[column][lane] * taps[(i + PH - row * SH) / DH][kw][lane];
          }
      }
    }
  store_tile<FINE_PACK>(args.grad_input, {first.n, first.c, first.z, first.y * SH, first.x * SW}, sums);
}

#else

// Returns the window whose tap `k` lies on `position`, or -1.
DEVICE Int window_over(const Window& window, Int position, Int k, Int windows) {
  Int distance = position + window.before - k * window.dilation;
  return distance >= 0 && window.stride.take_digit(distance) == 0 && distance < windows ? distance : -1;
}

// Each cell has one thread.
DEVICE void work(const Arguments& args, const Cell& at) {
  Wide sum = 0;
  for (Int channel = at.c * args.multiplier.value; channel < (at.c + 1) * args.multiplier.value; channel++)
    for (Int kd = 0; kd < args.depth.kernel; kd++) {
      const Int z = window_over(args.depth, at.z, kd, args.grad_output.size[D]);
      for (Int kh = 0; z >= 0 && kh < args.height.kernel; kh++) {
        const Int y = window_over(args.height, at.y, kh, args.grad_output.size[H]);
        for (Int kw = 0; y >= 0 && kw < args.width.kernel; kw++) {
          const Int x = window_over(args.width, at.x, kw, args.grad_output.size[W]);
          if (x < 0) continue;
          sum += Wide(args.grad_output[{at.n, channel, z, y, x}]) * Wide(args.weight[{0, channel, kd, kh, kw}]);
        }
      }
    }
  args.grad_input[at] = Result(sum);
}

#endif
