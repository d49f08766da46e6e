// This file defines register tiles. A thread owns TH x TW windows of LANES neighbouring channels, in one slice.
//
// The window is fixed at compile time (K, S, D and P are kernel, stride, dilation and leading padding; D, H and W the
// axes), so every loop unrolls and every array lives in registers. Extents and strides come at run time.
//
// Each tensor has a PACK: how many elements one access moves, along C if CHANNELS_LAST and along W if not. The host
// picks it so that a pack is aligned and lies wholly inside or outside the tensor. 0 means any strides.

constexpr int SPAN = (TW - 1) * SW + (KW - 1) * DW + 1;    // This many columns lie under a tile's windows.
constexpr int ROWS = (TH - 1) * SH + (BAND - 1) * DH + 1;  // This many rows lie under one band of their taps.

DEVICE constexpr int floor_divide(int a, int b) { return a / b - (a % b < 0); }

// Returns whether a cell this far from the start of a window is one of its taps.
DEVICE constexpr bool is_tap(int distance, int kernel, int dilation) {
  return distance >= 0 && distance % dilation == 0 && distance / dilation < kernel;
}

// Gradients and unpooling run the other way: a thread owns the cells that its windows step over, and visits every
// window that reaches them. Those are counted from the thread's first.
constexpr int OWN_ROWS = TH * SH, OWN_COLUMNS = TW * SW;
constexpr int TOP = -floor_divide((KH - 1) * DH - PH, SH), BOTTOM = (OWN_ROWS - 1 + PH) / SH;
constexpr int LEFT = -floor_divide((KW - 1) * DW - PW, SW), REACHING = (OWN_COLUMNS - 1 + PW) / SW - LEFT + 1;

// Finds the window whose tap `kd` lies in slice `z`. Returns false if that tap steps over the slice.
DEVICE bool window_over(Int z, int kd, Int& window) {
  const Int distance = z + PD - kd * DD;
  window = distance / SD;
  return distance % SD == 0;
}

// Returns the first window of this thread's tile.
DEVICE Cell corner_of(const Cell& thread) {
  return {thread.n, thread.c * LANES, thread.z, thread.y * TH, thread.x * TW};
}

// A pack is neighbouring elements that move in one instruction.
template <class E, int COUNT> struct alignas(sizeof(E) * COUNT) Pack {
  E item[COUNT];
};

// Returns the pack at `address` if `wanted`, and otherwise copies of `outside`.
template <int COUNT, class E> DEVICE Pack<E, COUNT> fetch(const Tensor<E>& tensor, E* address, bool wanted, E outside) {
  Pack<E, COUNT> pack;
  UNROLL for (int i = 0; i < COUNT; i++) pack.item[i] = outside;
  if constexpr (sizeof(E) < 4 && sizeof pack >= 4) {
    // It moves whole words, or the compiler would merge each narrow element with `outside` on its own.
    using Words = Pack<uint32, sizeof pack / 4>;
    Words words;
    memcpy(&words, &pack, sizeof pack);
    if (wanted) words = tensor.template as<Words>(address);
    memcpy(&pack, &words, sizeof pack);
  } else if (wanted) {
    pack = tensor.template as<Pack<E, COUNT>>(address);
  }
  return pack;
}

// Stepping in bytes saves the compiler a shift and a sign extension at every access.
template <class E> DEVICE E* advance(E* address, int count, int64 stride) {
  return reinterpret_cast<E*>(reinterpret_cast<char*>(address) + count * (stride * int64(sizeof(E))));
}

// This is one row of a tensor, with columns counted from a cell that may lie in the padding.
template <int PACK, class E> struct Row {
  static constexpr bool ALONG = PACK > 0 && !CHANNELS_LAST;
  static constexpr int COUNT = PACK > 0 ? PACK : 1;
  const Tensor<E>& tensor;
  const Int x;
  const bool exists;
  E* const origin;

  DEVICE Row(const Tensor<E>& tensor, const Cell& at)
      : tensor(tensor),
        x(at.x),
        exists(tensor.has(D, at.z) && tensor.has(H, at.y)),
        origin(tensor.data + tensor.plane(at.n, at.c) +
               (ALONG ? tensor.within(at.z, at.y, 0) + x : tensor.within(at.z, at.y, x))) {}

  DEVICE bool has(int column) const { return exists && tensor.has(W, x + column); }
  DEVICE E* address(int column, int lane) const {
    return advance(advance(origin, column, ALONG ? 1 : tensor.stride[W]), lane, PACK > 0 ? 1 : tensor.stride[C]);
  }

  // Loads the columns from FROM to FROM + LENGTH - 1.
  template <int FROM, class V, int LENGTH> DEVICE void load(V (&values)[LENGTH][LANES], E outside) const {
    if constexpr (ALONG) {
      UNROLL for (int first = floor_divide(FROM, COUNT) * COUNT; first < FROM + LENGTH; first += COUNT) {
        const int begin = most(first, FROM), end = least(first + COUNT, FROM + LENGTH);
        if (end - begin == 1) {
          values[begin - FROM][0] = V(fetch<1>(tensor, address(begin, 0), has(begin), outside).item[0]);
        } else {
          const Pack<E, COUNT> pack = fetch<COUNT>(tensor, address(first, 0), has(first), outside);
          UNROLL for (int i = 0; i < COUNT; i++)
            if (first + i >= begin && first + i < end) values[first + i - FROM][0] = V(pack.item[i]);
        }
      }
    } else {
      UNROLL for (int j = 0; j < LENGTH; j++) UNROLL for (int lane = 0; lane < LANES; lane += COUNT) {
        const Pack<E, COUNT> pack = fetch<COUNT>(tensor, address(FROM + j, lane), has(FROM + j), outside);
        UNROLL for (int i = 0; i < COUNT; i++) values[j][lane + i] = V(pack.item[i]);
      }
    }
  }

  template <class V, int LENGTH> DEVICE void store(const V (&values)[LENGTH][LANES]) const {
    UNROLL for (int j = 0; j < LENGTH; j += ALONG ? COUNT : 1)
      UNROLL for (int lane = 0; lane < LANES; lane += COUNT) {
        Pack<E, COUNT> pack;
        UNROLL for (int i = 0; i < COUNT; i++) pack.item[i] = E(ALONG ? values[j + i][0] : values[j][lane + i]);
        if (has(j)) tensor.template as<Pack<E, COUNT>>(address(j, lane)) = pack;
      }
  }
};

// Loads the cells of one input row under a tile's windows, from column `at.x - PW` on, with the padding in place.
DEVICE void load_span(const Launch& args, const Tensor<T>& input, const Cell& at,
                      Wide (&values)[SPAN][LANES], T outside) {
  const Cell real = args.copied_cell(at);
  const Row<FINE_PACK, T> row(input, {at.n, at.c, real.z, real.y, at.x});
  row.load<-PW>(values, outside);
  if (PADDING_MODE != NONE)
    UNROLL for (int j = 0; j < SPAN; j++) if (!row.has(j - PW))
      UNROLL for (int lane = 0; lane < LANES; lane++)
        values[j][lane] = Wide(input[{at.n, at.c + lane, real.z, real.y, args.width.copied_cell(at.x + j - PW)}]);
}

template <int PACK, class E, class V, int HEIGHT, int LENGTH>
DEVICE void store_tile(const Tensor<E>& tensor, const Cell& at, const V (&values)[HEIGHT][LENGTH][LANES]) {
  UNROLL for (int i = 0; i < HEIGHT; i++) Row<PACK, E>(tensor, {at.n, at.c, at.z, at.y + i, at.x}).store(values[i]);
}

// Loads one band of a dense weight, which is laid out [tap][channel] if CHANNELS_LAST and [channel][tap] if not.
template <class E, class V>
DEVICE void load_band(const Tensor<E>& weight, Int channel, int kd, int top, V (&taps)[BAND][KW][LANES]) {
  const Int step = CHANNELS_LAST ? weight.size[C] : 1;
  E* const first = weight.data + channel * (CHANNELS_LAST ? 1 : KD * KH * KW) + (kd * KH + top) * KW * step;
  UNROLL for (int kh = 0; kh < BAND; kh++) UNROLL for (int kw = 0; kw < KW; kw++) {
    const Pack<E, LANES> pack = fetch<LANES>(weight, advance(first, kh * KW + kw, step), true, E(0.f));
    UNROLL for (int lane = 0; lane < LANES; lane++) taps[kh][kw][lane] = V(pack.item[lane]);
  }
}

#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)
#define EACH_OUTPUT UNROLL for (int i = 0; i < TH; i++) UNROLL for (int j = 0; j < TW; j++) EACH_LANE
