// This file merges a window from its parts. A file of statistics/ comes before it, and defines:
//
//   State                      what is known of some cells
//   neutral()                  what `lift` makes an empty state of. For a tile it is a cell, which stands for padding
//   lift(cell)                 the state of one cell
//   merge(earlier, later)      the state of two groups of cells that follow each other in scan order
//   finish(state, divisor)     the result for a whole window
//   replaces(later, earlier)   only if it PICKS_A_CELL, and so has an index: whether `merge` picks the later one

// A summary is a state, the flat position of the cell that it picked, and a count of cells. Start one as `neutral()`.
struct Summary {
  State state;
  Int position;
  int64 count;

  DEVICE void add(const Summary& later) {
#if PICKS_A_CELL
    if (replaces(later.state, state)) position = later.position;
#endif
    state = merge(state, later.state);
  }
  // Does what `add` does, for a summary that was not started with its first cell's position.
  DEVICE void append(const Summary& later) {
    if (!count) position = later.position;
    count += later.count;
    add(later);
  }
  DEVICE void write(const Pooling& args, const Cell& out, int64 empty_taps) const {
    args.write(out, Result(finish(state, args.divisor_for(out, count, empty_taps))), position, count);
  }
};
