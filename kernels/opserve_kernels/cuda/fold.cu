// Sums a tensor's batch down to the result's, in a fixed order. Between equal batches it is a converting copy.

struct Arguments : Call {
  Tensor<T> source;
  Tensor<RESULT> result;
};

KERNEL run(const Arguments a) {
  Cell at;
  if (!a.find_job(at)) return;
  Wide sum = Wide(a.source[at]);
  for (Int n = at.n + a.result.size[N]; n < a.source.size[N]; n += a.result.size[N])
    sum += Wide(a.source[{n, at.c, at.z, at.y, at.x}]);
  a.result[at] = RESULT(sum);
}
