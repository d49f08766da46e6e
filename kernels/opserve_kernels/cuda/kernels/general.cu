// This kernel pools any window, with one thread for each output.

using Arguments = Pooling;

DEVICE void work(const Arguments& args, const Cell& out) {
  Summary total = {lift(neutral())};
  const int64 empty_taps = args.scan(out, [&](T cell, Int position) { total.append({lift(Wide(cell)), position, 1}); });
  total.write(args, out, empty_taps);
}
