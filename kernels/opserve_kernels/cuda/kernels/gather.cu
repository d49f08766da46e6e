// Each result cell takes the source cell that its index names: unpooling's backward, or with CLAIMED the second half
// of unpooling, where the indices are the claims of claim.cu and an unclaimed cell is zero.

struct Arguments : Launch {  // `cells` numbers one plane of the source.
  Tensor<T> source;
  Tensor<Index> indices;
  Tensor<T> result;
  Tensor<int32> flag;
};

DEVICE void work(const Arguments& args, const Cell& to) {
  Cell from;
  if (args.follow(int64(args.indices[to]) - CLAIMED, to, from))
    args.result[to] = T(Wide(args.source[from]));  // This makes any true byte 1.
  else if (CLAIMED)
    args.result[to] = T(0);
  else
    args.flag[0] = 1;
}
