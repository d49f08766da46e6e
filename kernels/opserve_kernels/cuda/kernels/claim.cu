// This is the first half of unpooling with any indices. Each input claims its output cell with its own flat position
// plus one. An integer maximum does not depend on order, so the last duplicate always wins. gather.cu moves the values.

struct Arguments : Launch {  // `cells` numbers one plane of the claims.
  Tensor<Index> indices;
  Tensor<T> claims;  // They start as zeros.
  Tensor<int32> flag;
};

DEVICE void work(const Arguments& args, const Cell& from) {
  Cell to;
  if (args.follow(args.indices[from], from, to))
    atomicMax(&args.claims[to], T(args.indices.flat(from.z, from.y, from.x) + 1));
  else
    args.flag[0] = 1;
}
