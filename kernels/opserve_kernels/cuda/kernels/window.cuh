// This file says which cells a pooling's window counts, and what it gives if they are too few. No statistic knows that.

struct Pooling : Launch {
  Tensor<T> input;
  Tensor<Result> output;
  Tensor<Index> indices;
  Tensor<uint8> footprint;

  DEVICE bool is_missing(Wide cell) const { return MISSING && is_nodata(cell); }

  // Calls `visit(cell, its flat position)` for a place in the input or its padding mode, unless that cell is missing.
  template <class Visit> DEVICE void read(const Cell& place, Visit visit) const {
    const Cell at = copied_cell(place);
    const bool is_zero = PADDING_MODE == ZEROS && !input.has(at);
    const T cell = is_zero ? T(Wide(0)) : input[at];
    if (!is_missing(Wide(cell))) visit(cell, is_zero ? -1 : input.flat(at.z, at.y, at.x));
  }

  // A tap is empty over padding with no mode. Only a divisor that goes by the cells counted needs to know how many are.
  DEVICE int64 empty_taps_of_box(const Cell& out) const {
    return MISSING && counts_padding && PADDING_MODE == NONE ? cells_in(out, true) - cells_in(out, false) : 0;
  }

  // Reads a window in scan order, and gives the number of its empty taps. A plain box visits its real taps alone, so
  // one far larger than the input costs no more than the input.
  template <class Visit> DEVICE int64 scan(const Cell& out, Visit visit) const {
    const auto taps = [](const Window& window, Int at) {
      return FOOTPRINT || PADDING_MODE != NONE ? window.padded_taps(at) : window.real_taps(at);
    };
    const Taps zs = taps(depth, out.z), ys = taps(height, out.y), xs = taps(width, out.x);
    int64 empty_taps = FOOTPRINT ? 0 : empty_taps_of_box(out);
    Cell place = out, tap = {};
    for (place.z = zs.first, tap.z = 0; place.z < zs.end; place.z += zs.step, tap.z++)
      for (place.y = ys.first, tap.y = 0; place.y < ys.end; place.y += ys.step, tap.y++)
        for (place.x = xs.first, tap.x = 0; place.x < xs.end; place.x += xs.step, tap.x++) {
          if (FOOTPRINT && !footprint[tap]) continue;
          if (FOOTPRINT && PADDING_MODE == NONE && !input.has(place)) empty_taps++;
          else read(place, visit);
        }
    return empty_taps;
  }

  DEVICE int64 divisor_for(const Cell& out, int64 count, int64 empty_taps) const {
    if (fixed_divisor || !(MISSING || FOOTPRINT)) return divisor_of(out);
    return most(1LL, count + (counts_padding ? empty_taps : 0));
  }

  // Writes the result of a window that counted `count` cells.
  DEVICE void write(const Cell& out, Result result, Int position, int64 count) const {
#if MISSING
    result = off_nodata(result);
    if (count < min_count) result = result_nodata, position = -1;
#endif
    output[out] = result;
    if (indices.data) indices[out] = Index(position);
  }
};
