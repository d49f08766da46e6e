// The sum of the cells over the divisor. Sums have 64 bits, so that a large window loses nothing, or 32 for FEW_CELLS.

using Sum = Either<FEW_CELLS && !(IS_INTEGER && sizeof(T) > 2), Wide, Either<IS_INTEGER, int64, float64>>;

// Finite cells can overflow a sum with no more range than theirs. A second sum, of scaled cells, then stands in for it.
constexpr bool MAY_OVERFLOW = !IS_INTEGER && sizeof(Sum) == sizeof(Wide) && !IS_FLOAT16<T>;
constexpr int PLAIN = 0, SCALED = MAY_OVERFLOW ? 1 : PLAIN;
constexpr float SCALE = 0x1p-64f;
struct State { Sum sums[SCALED + 1]; };

DEVICE Wide neutral() { return 0; }

DEVICE State lift(Wide cell) {
  State state = {Sum(cell)};
  if (MAY_OVERFLOW) state.sums[SCALED] = cell * SCALE;
  return state;
}

DEVICE State merge(State earlier, State later) {
  UNROLL for (int i = PLAIN; i <= SCALED; i++) earlier.sums[i] += later.sums[i];
  return earlier;
}

DEVICE Wide finish(State state, int64 divisor) {
  const Sum sum = state.sums[PLAIN];
  if (!IS_INTEGER) {
    const bool is_finite = sum - sum == 0;
    return MAY_OVERFLOW && !is_finite ? state.sums[SCALED] / Sum(divisor) / SCALE : sum / Sum(divisor);
  }
  // To the nearest, ties to even. A divisor that a narrow sum's type cannot hold gives 0 either way.
  const int64 magnitude = most(divisor, -divisor);
  const Sum by = sizeof(Sum) == 4 ? least(magnitude, 0x7fffffffLL) : magnitude, number = most(sum, -sum);
  const Sum quotient = number / by, rest = number - quotient * by;
  const Sum rounded = quotient + (rest > by - rest || (rest == by - rest && int64(quotient) % 2));
  return least(most((sum < 0) == (divisor < 0) ? rounded : -rounded, Sum(LOWEST)), Sum(HIGHEST));
}
