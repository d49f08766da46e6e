// This is pooling's backward for any window. A thread owns a window-sized block of the zeroed sums. It goes through the
// windows that touch its block in row-major order, and adds those whose index lands there. A window touches at most
// three blocks on each axis, so the work follows the tensors' sizes however much the windows overlap.

struct Arguments : Launch {  // `cells` numbers one plane of the sums.
  Tensor<Wide> sums;
  Tensor<T> grad_output;
  Tensor<Index> indices;
  Tensor<int32> flag;
};

struct Block {
  const Window& window;
  const Int length, begin, end, first_window, last_window;

  DEVICE Block(const Window& window, Int number, Int windows)
      : window(window),
        length(window.parts.quotient(window.extent() + window.parts.value - 1)),
        begin(number * length),
        end(begin + length),
        first_window(window.stride.quotient(
            most(0LL, begin * window.parts.value + window.before - window.extent() + window.stride.value))),
        last_window(least(windows - 1, window.stride.quotient(end * window.parts.value - 1 + window.before))) {}

  DEVICE bool owns(Int position) const { return position >= begin && position < end; }
  DEVICE bool is_tap(Int out, Int position) const {
    const bool within = position >= window.real_start(out) && position < window.real_end(out);
    return within && uint32(position - window.start(out)) % uint32(window.dilation) == 0;
  }
};

DEVICE void work(const Arguments& args, const Cell& thread) {
  const Block depth(args.depth, thread.z, args.indices.size[D]), height(args.height, thread.y, args.indices.size[H]);
  const Block width(args.width, thread.x, args.indices.size[W]);
  for (Int z = depth.first_window; z <= depth.last_window; z++)
    for (Int y = height.first_window; y <= height.last_window; y++)
      for (Int x = width.first_window; x <= width.last_window; x++) {
        const Cell out = {thread.n, thread.c, z, y, x};
        Cell at;
        if (!(args.follow(args.indices[out], thread, at) && depth.is_tap(z, at.z) && height.is_tap(y, at.y) &&
              width.is_tap(x, at.x)))
          args.flag[0] = 1;
        else if (depth.owns(at.z) && height.owns(at.y) && width.owns(at.x))
          args.sums[at] += Wide(args.grad_output[out]);
      }
}
