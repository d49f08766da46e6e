// Pooling with any window. One thread per output visits its real taps alone, so a window far larger than the input
// costs no more than the input.

using Arguments = Pooling;

DEVICE void work(const Arguments& args, const Cell& out) {
  const Taps depth = args.depth.real_taps(out.z), height = args.height.real_taps(out.y);
  const Taps width = args.width.real_taps(out.x);
  Summary total = {lift(neutral()), args.input.flat(depth.first, height.first, width.first)};
  for (Int z = depth.first; z < depth.end; z += depth.step)
    for (Int y = height.first; y < height.end; y += height.step)
      for (Int x = width.first; x < width.end; x += width.step)
        total.add({lift(Wide(args.input[{out.n, out.c, z, y, x}])), args.input.flat(z, y, x)});
  total.write(args, out);
}
