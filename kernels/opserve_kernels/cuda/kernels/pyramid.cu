// This kernel pools large windows axis by axis. A run of level 1 merges FAN cells, one of level 2 FAN of those, and
// so on. Any stretch is then a few runs of each level. One thread merges one stretch: a new run, or a window.
//
//   level 2           [-------]             (drawn with a FAN of 2)
//   level 1       [---]       [---]
//   cells       . . . . . . . . . . .
//
// Dilated taps have a pyramid for each phase: run r of a level lies at r * dilation + phase. The levels lie end to end.
// Padding with a mode is taken as a part of the input.

constexpr int FAN = 8;
using Stored = Either<PICKS_A_CELL, T, State>;
static_assert(sizeof(Stored) <= STORED_BYTES, "the host leaves too little room for this statistic's state");

struct Summaries {
  Tensor<Stored> states;
  Tensor<int64> positions;  // These are absent without indices.
  Tensor<int64> counts;     // These are absent unless cells can be missing.

  DEVICE Summary operator[](const Cell& at) const {
    return {State(states[at]), positions.data ? positions[at] : 0, MISSING ? counts[at] : 1};
  }
  DEVICE void store(const Cell& at, const Summary& summary) const {
    states[at] = Stored(summary.state);
    if (positions.data) positions[at] = summary.position;
    if (MISSING) counts[at] = summary.count;
  }
};

struct Arguments : Pooling {
  Summaries earlier, pyramid, results;  // The first axis has no `earlier` but the input, and the last no `results`.
  int64 axis, levels, run_cells, results_start;  // These are the host's `Stretches`.

  DEVICE Cell moved(const Cell& at, Int to) const {
    return {at.n, at.c, axis == D ? to : at.z, axis == H ? to : at.y, axis == W ? to : at.x};
  }
  DEVICE Summary part(Int level, Cell at) const {
    if (level) return pyramid[at];
    if (earlier.states.data) return earlier[at];
    if (PADDING_MODE != NONE) at.z -= depth.before, at.y -= height.before, at.x -= width.before;
    Summary found = {lift(neutral())};
    read(at, [&](T cell, Int position) { found = {lift(Wide(cell)), position, 1}; });
    return found;
  }
};

DEVICE void work(const Arguments& args, const Cell& at) {
  Window window = args.axis == D ? args.depth : args.axis == H ? args.height : args.width;
  if (PADDING_MODE != NONE) window.size += window.before + window.after, window.before = window.after = 0;
  const Int out = args.axis == D ? at.z : args.axis == H ? at.y : at.x, step = window.dilation;
  const Int run_start = out / step * args.run_cells * step + out % step;
  const Taps taps =
      args.run_cells ? Taps{run_start, least(run_start + args.run_cells * step, window.size)} : window.real_taps(out);

  Summary total = {lift(neutral())};
  for (Int position = taps.first; position < taps.end;) {
    // Climb to the longest run that starts here and ends within the stretch.
    Int level = 0, level_start = 0, runs = (window.size + step - 1) / step, run = position / step, reach = step;
    for (; level < args.levels && run % FAN == 0 && position + reach * FAN - step < taps.end; level++) {
      if (level) level_start += runs * step;
      runs /= FAN, run /= FAN, reach *= FAN;
    }
    total.append(args.part(level, args.moved(at, level_start + run * step + position % step)));
    position += reach;
  }
  if (args.results.states.data) args.results.store(args.moved(at, args.results_start + out), total);
  else total.write(args, at, args.empty_taps_of_box(at));
}
