// This kernel finds holes or marks them, with one thread for each cell. lowering/options.py says what needs that.

struct Arguments : Launch {
  Tensor<T> input;
  Tensor<Result> output;
  Tensor<Index> indices;
};

DEVICE void work(const Arguments& args, const Cell& at) {
  const bool is_hole = args.is_nodata(Wide(args.input[{at.n, args.multiplier.quotient(at.c), at.z, at.y, at.x}]));
#if FINDS
  args.output[at] = Result(int32(is_hole));
#else
  if (is_hole) args.output[at] = args.result_nodata;
  else if (!KEEPS_HOLES) args.output[at] = args.off_nodata(args.output[at]);
  if (is_hole && args.indices.data) args.indices[at] = -1;
#endif
}
