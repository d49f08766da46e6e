// This kernel gives the gradient of padding that copies cells: each cell sums its own gradient and those of its copies.

struct Arguments : Launch {
  Tensor<Wide> padded;
  Tensor<T> result;
};

// These positions along the padded axis hold one cell. They are a series and, where padding mirrors, a second one.
struct Copies {
  Int step, first, forward_count, first_mirrored = 0, mirrored_count = 0;

  DEVICE Copies(const Window& window, Int cell) {
    const Int length = window.before + window.size + window.after, position = window.before + cell;
    if (PADDING_MODE == REPLICATE) {
      step = 1, first = cell == 0 ? 0 : position;
      forward_count = (cell == window.size - 1 ? length : position + 1) - first;
      return;
    }
    step = window.period(), first = position % step, forward_count = (length - first + step - 1) / step;
    first_mirrored = (window.before + window.mirrored(cell)) % step;
    if (PADDING_MODE != CIRCULAR && first_mirrored != first)
      mirrored_count = (length - first_mirrored + step - 1) / step;
  }

  DEVICE Int count() const { return forward_count + mirrored_count; }
  DEVICE Int operator[](Int i) const {
    return i < forward_count ? first + i * step : first_mirrored + (i - forward_count) * step;
  }
};

DEVICE void work(const Arguments& args, const Cell& at) {
  const Copies depth(args.depth, at.z), height(args.height, at.y), width(args.width, at.x);
  double sum = 0;
  for (Int z = 0; z < depth.count(); z++)
    for (Int y = 0; y < height.count(); y++)
      for (Int x = 0; x < width.count(); x++) sum += args.padded[{at.n, at.c, depth[z], height[y], width[x]}];
  args.result[at] = T(Wide(sum));
}
