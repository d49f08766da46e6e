// Partial sums of a convolution's weight and bias gradients; fold.cu adds them up.
// Of P parts, part p takes every P-th point of `cells` from p on, so neighbouring parts read neighbouring memory.

struct Arguments : Call {
  Tensor<T> input, grad_output;
  Tensor<Wide> weight_parts, bias_parts;  // N counts the parts
};

#ifdef TILED

// `cells` numbers the tiles of grad_output. A job is one part (x) of one band (y) of one slice (z) of the kernel.
KERNEL run(const Arguments a) {
  Cell job;
  if (!a.find_job(job)) return;
  const Int part = job.x, top = job.y * BAND, kd = job.z;

  Wide sums[BAND][KW][LANES] = {}, bias[LANES] = {};
  ROLLED for (Int number = part; number < Int(a.cells.count); number += Int(a.bias_parts.size[N])) {
    const Cell out = corner_of(a.cell(number, job));
    Wide gradient[TH][TW][LANES];
    UNROLL for (int i = 0; i < TH; i++) {
      Row<COARSE_PACK, T>(a.grad_output, {out.n, out.c, out.z, out.y + i, out.x}).load<0>(gradient[i], T(0.f));
      UNROLL for (int j = 0; j < TW; j++) EACH_LANE bias[lane] += gradient[i][j][lane];
    }
    const Int channel = a.multiplier.quotient(out.c), z = out.z * SD - PD + kd * DD, y = out.y * SH - PH + top * DH;
    UNROLL for (int row = 0; row < ROWS; row++) {
      Wide values[SPAN][LANES];
      Row<FINE_PACK, T>(a.input, {out.n, channel, z, y + row, out.x * SW}).load<-PW>(values, T(0.f));
      UNROLL for (int i = 0; i < TH; i++) if (is_tap(row - i * SH, BAND, DH)) UNROLL for (int j = 0; j < TW; j++) {
        // A window past the edge has no gradient, and must not multiply an infinite input by zero.
        if (a.grad_output.has(H, out.y + i) && a.grad_output.has(W, out.x + j))
          UNROLL for (int kw = 0; kw < KW; kw++) EACH_LANE
            sums[(row - i * SH) / DH][kw][lane] += values[j * SW + kw * DW][lane] * gradient[i][j][lane];
      }
    }
  }

  EACH_LANE {
    const Int channel = job.c * LANES + lane;
    UNROLL for (int kh = 0; kh < BAND; kh++) UNROLL for (int kw = 0; kw < KW; kw++)
      a.weight_parts[{part, channel, kd, top + kh, kw}] = sums[kh][kw][lane];
    if (kd == 0 && top == 0) a.bias_parts[{part, channel, 0, 0, 0}] = bias[lane];
  }
}

#else

// `cells` numbers the cells of grad_output. A job is one part of one tap.
KERNEL run(const Arguments a) {
  Cell job;
  if (!a.find_job(job)) return;
  double sum = 0, bias = 0;  // a large kernel has few parts, so these sums are long
  for (Int number = job.n; number < a.cells.count; number += a.bias_parts.size[N]) {
    const Cell out = a.cell(number, job);
    const Cell at = {
        out.n, a.multiplier.quotient(out.c), a.depth.tap(out.z, job.z), a.height.tap(out.y, job.y),
        a.width.tap(out.x, job.x)};
    const double gradient = Wide(a.grad_output[out]);
    sum += gradient * (a.input.has(at) ? Wide(a.input[at]) : 0);
    bias += gradient;
  }
  a.weight_parts[job] = Wide(sum);
  if (job.z == 0 && job.y == 0 && job.x == 0) a.bias_parts[job] = Wide(bias);
}

#endif
