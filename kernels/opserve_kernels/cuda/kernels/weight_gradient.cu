// This kernel makes partial sums of a convolution's weight and bias gradients. fold.cu adds them up.
// Of P parts, part p takes every P-th point of `cells` from p on, so neighbouring parts read neighbouring memory.
//
//   grad_weight[k] = the sum over the outputs o of grad_output[o] * input[o * stride - padding + k * dilation]

struct Arguments : Launch {
  Tensor<T> input, grad_output;
  Tensor<Wide> weight_parts, bias_parts;  // N counts the parts.
};

#ifdef TILED

// `cells` numbers the tiles of grad_output. A thread sums one part (x) of one band (y) of one slice (z) of the kernel.
DEVICE void work(const Arguments& args, const Cell& thread) {
  const Int part = thread.x, top = thread.y * BAND, kd = thread.z;

  Wide sums[BAND][KW][LANES] = {}, bias[LANES] = {};
  ROLLED for (Int number = part; number < Int(args.cells.count); number += Int(args.bias_parts.size[N])) {
    const Cell out = corner_of(args.cell(number, thread));
    Wide gradient[TH][TW][LANES];
    UNROLL for (int i = 0; i < TH; i++) {
      Row<COARSE_PACK, T>(args.grad_output, {out.n, out.c, out.z, out.y + i, out.x}).load<0>(gradient[i], T(0.f));
      UNROLL for (int j = 0; j < TW; j++) EACH_LANE bias[lane] += gradient[i][j][lane];
    }
    const Int channel = args.multiplier.quotient(out.c), z = out.z * SD - PD + kd * DD, y = out.y * SH - PH + top * DH;
    UNROLL for (int row = 0; row < ROWS; row++) {
      Wide values[SPAN][LANES];
      load_span(args, args.input, {out.n, channel, z, y + row, out.x * SW}, values, T(0.f));
      UNROLL for (int i = 0; i < TH; i++) if (is_tap(row - i * SH, BAND, DH)) UNROLL for (int j = 0; j < TW; j++) {
        // A window past the edge has no gradient, and must not multiply an infinite input by zero.
        if (args.grad_output.has(H, out.y + i) && args.grad_output.has(W, out.x + j))
          UNROLL for (int kw = 0; kw < KW; kw++) EACH_LANE
            sums[(row - i * SH) / DH][kw][lane] += values[j * SW + kw * DW][lane] * gradient[i][j][lane];
      }
    }
  }

  EACH_LANE {
    const Int channel = thread.c * LANES + lane;
    UNROLL for (int kh = 0; kh < BAND; kh++) UNROLL for (int kw = 0; kw < KW; kw++)
      args.weight_parts[{part, channel, kd, top + kh, kw}] = sums[kh][kw][lane];
    if (kd == 0 && top == 0) args.bias_parts[{part, channel, 0, 0, 0}] = bias[lane];
  }
}

#else

// `cells` numbers the cells of grad_output. A thread sums one part of one tap.
DEVICE void work(const Arguments& args, const Cell& thread) {
  double sum = 0, bias = 0;  // A large kernel has few parts, so these sums are long.
  for (Int number = thread.n; number < args.cells.count; number += args.bias_parts.size[N]) {
    const Cell out = args.cell(number, thread);
    const double gradient = Wide(args.grad_output[out]);
    sum += gradient * args.input.or_zero(args.cell_under(out, thread));
    bias += gradient;
  }
  args.weight_parts[thread] = Wide(sum);
  if (thread.z == 0 && thread.y == 0 && thread.x == 0) args.bias_parts[thread] = Wide(bias);
}

#endif
