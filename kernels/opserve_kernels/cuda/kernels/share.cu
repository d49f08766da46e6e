// Each gradient of an average, over its window's divisor.

struct Arguments : Launch {
  Tensor<T> grad_output;
  Tensor<Wide> shares;
};

KERNEL run(const Arguments args) {
  Cell at;
  if (args.find_thread(at)) args.shares[at] = Wide(args.grad_output[at]) / Wide(divisor_of(args, at));
}
