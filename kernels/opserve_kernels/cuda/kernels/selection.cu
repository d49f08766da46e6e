// Pooling with a statistic that cannot be merged from parts. One thread for each output scans its window many times,
// and so needs no array. Its file of statistics/ comes before this one, and defines:
//
//   Arguments                  `Pooling`, with the statistic's own parameters if it has any
//   select(args, out, count)   the result for a window of `count` cells

DEVICE void work(const Arguments& args, const Cell& out) {
  int64 count = 0;
  args.scan(out, [&](T, Int) { count++; });
  args.write(out, Result(select(args, out, count)), -1, count);
}
