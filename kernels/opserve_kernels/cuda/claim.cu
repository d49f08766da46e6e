// The first half of unpooling with any indices. Each input claims its output cell with its own flat position plus
// one. An integer maximum does not depend on order, so the last duplicate always wins. gather.cu moves the values.

struct Arguments : Call {  // `cells` numbers one plane of the claims
  Tensor<Index> indices;
  Tensor<T> claims;  // zeroed
  Tensor<int32> flag;
};

KERNEL run(const Arguments a) {
  Cell from, to;
  if (!a.find_job(from)) return;
  if (a.follow(a.indices[from], from, to))
    atomicMax(&a.claims[to], T(a.indices.flat(from.z, from.y, from.x) + 1));
  else
    a.flag[0] = 1;
}
