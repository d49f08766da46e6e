// This kernel sums a tensor's batch down to the result's, in a fixed order. Between equal batches it only converts.

struct Arguments : Launch {
  Tensor<T> source;
  Tensor<Result> result;
};

DEVICE void work(const Arguments& args, const Cell& at) {
  Wide sum = Wide(args.source[at]);
  for (Int n = at.n + args.result.size[N]; n < args.source.size[N]; n += args.result.size[N])
    sum += Wide(args.source[{n, at.c, at.z, at.y, at.x}]);
  args.result[at] = Result(sum);
}
