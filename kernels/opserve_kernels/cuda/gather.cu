// Each result cell takes the source cell that its index names: unpooling's backward, or with CLAIMED the second half
// of unpooling, where the indices are the claims of claim.cu and an unclaimed cell is zero.

struct Arguments : Call {  // `cells` numbers one plane of the source
  Tensor<T> source;
  Tensor<Index> indices;
  Tensor<T> result;
  Tensor<int32> flag;
};

KERNEL run(const Arguments a) {
  Cell to, from;
  if (!a.find_job(to)) return;
  if (a.follow(int64(a.indices[to]) - CLAIMED, to, from))
    a.result[to] = a.source[from];
  else if (CLAIMED)
    a.result[to] = 0;
  else
    a.flag[0] = 1;
}
