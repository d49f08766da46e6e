// The gradient of padding that copies cells: each cell sums its own gradient and those of its copies.

struct Arguments : Launch {
  Tensor<Wide> padded;
  Tensor<T> result;
};

// The positions along an axis that hold one cell, from left to right: a run of padding, the cell, and another run.
struct Copies {
  Int cell, left, left_count, right, right_count;

  DEVICE Copies(const Window& window, Int cell) : cell(cell) {
    const Int size = window.size;
    if (PADDING_MODE == REPLICATE) {
      left = -window.before, left_count = cell == 0 ? window.before : 0;
      right = size, right_count = cell == size - 1 ? window.after : 0;
    } else {
      left = PADDING_MODE == REFLECT ? -cell : cell - size;
      right = PADDING_MODE == REFLECT ? 2 * (size - 1) - cell : cell + size;
      left_count = left < 0 && left >= -window.before, right_count = right >= size && right < size + window.after;
    }
  }

  DEVICE Int count() const { return left_count + 1 + right_count; }
  DEVICE Int operator[](Int i) const {
    return i < left_count ? left + i : i == left_count ? cell : right + (i - left_count - 1);
  }
};

DEVICE void work(const Arguments& args, const Cell& at) {
  const Copies depth(args.depth, at.z), height(args.height, at.y), width(args.width, at.x);
  double sum = 0;
  for (Int z = 0; z < depth.count(); z++)
    for (Int y = 0; y < height.count(); y++)
      for (Int x = 0; x < width.count(); x++)
        sum += args.padded[{
            at.n, at.c, depth[z] + args.depth.before, height[y] + args.height.before, width[x] + args.width.before}];
  args.result[at] = T(Wide(sum));
}
