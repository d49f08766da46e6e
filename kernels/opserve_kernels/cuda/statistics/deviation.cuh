// A standard deviation sums how far the cells lie from one of them, their origin, and the squares of that. So nothing
// large is ever squared, and equal cells give exactly 0. Merging measures the later cells from the earlier ones' origin.

using Origin = Either<IS_INTEGER && sizeof(T) == 8, Wide, float64>;  // float64 does not hold every 64-bit integer.
struct State {
  float64 count;
  Origin origin;
  float64 sum, squares;
};

// No cell leaves a deviation as it is, so this stands for none at all.
struct NoCell {};
DEVICE NoCell neutral() { return {}; }
DEVICE State lift(NoCell) { return {}; }
DEVICE State lift(Wide cell) { return {1, Origin(cell), 0, 0}; }

DEVICE float64 difference(Origin to, Origin from) {
  if constexpr (IS_REAL<Origin>) return to - from;
  else return to < from ? -float64(uint64(from) - uint64(to)) : float64(uint64(to) - uint64(from));
}

DEVICE State merge(State earlier, State later) {
  if (!earlier.count || !later.count) return earlier.count ? earlier : later;
  const float64 shift = difference(later.origin, earlier.origin), moved_sum = later.sum + later.count * shift;
  const float64 moved_squares = later.squares + shift * (later.sum + moved_sum);
  return {earlier.count + later.count, earlier.origin, earlier.sum + moved_sum, earlier.squares + moved_squares};
}

// The host gives `ddof + 1` as a fixed divisor. A cell that is not finite gives NaN, even if it is alone.
DEVICE Result finish(State state, int64 least_cells) {
  const float64 freedom = state.count - float64(least_cells - 1);
  const float64 spread = state.count * state.squares - state.sum * state.sum + difference(state.origin, state.origin);
  const float64 variance = (spread < 0 ? 0 : spread) / (state.count * freedom);
  return rounded_to<Result>(freedom > 0 ? sqrt(variance) : __int_as_float(0x7fc00000));
}
