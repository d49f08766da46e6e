// This kernel divides each gradient of an average by its window's divisor.

struct Arguments : Launch {
  Tensor<T> grad_output;
  Tensor<Result> shares;
};

DEVICE void work(const Arguments& args, const Cell& at) {
  args.shares[at] = Wide(args.grad_output[at]) / Wide(args.divisor_of(at));
}
