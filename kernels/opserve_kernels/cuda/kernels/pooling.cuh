// What the pooling algorithms share. A file of statistics/ comes before this one, and defines:
//
//   State                      what is known of some cells
//   neutral()                  a cell that changes no state, as padding must not
//   lift(cell)                 the state of one cell
//   merge(earlier, later)      the state of two groups of cells that follow each other in scan order
//   finish(state, divisor)     the result for a whole window
//   replaces(later, earlier)   only if it PICKS_A_CELL, and so has an index: whether `merge` picks the later one

struct Pooling : Launch {
  Tensor<T> input;
  Tensor<Result> output;
  Tensor<Index> indices;
};

// A state, and the flat position of the cell that it picked. Start one as `neutral()` at the first real tap.
struct Summary {
  State state;
  Int position;

  DEVICE void add(const Summary& later) {
#if PICKS_A_CELL
    if (replaces(later.state, state)) position = later.position;
#endif
    state = merge(state, later.state);
  }
  DEVICE void write(const Pooling& args, const Cell& out) const {
    args.output[out] = Result(finish(state, args.divisor_of(out)));
    if (args.indices.data) args.indices[out] = Index(position);
  }
};
