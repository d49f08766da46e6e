// A mean is the sum of the cells over the divisor. Sums have 64 bits, so that a large window loses nothing. With
// FEW_CELLS they have 32, unless the cells are wide integers, or are floats that give another type.

constexpr bool HAS_NARROW_SUMS = FEW_CELLS && (IS_INTEGER ? sizeof(T) <= 2 : !CONVERTS);
using Sum = Either<HAS_NARROW_SUMS, Wide, Either<IS_INTEGER, int64, float64>>;

// Finite cells can overflow a sum with no more range than theirs. A second sum, of scaled cells, then stands in for it.
constexpr bool MAY_OVERFLOW = !IS_INTEGER && sizeof(Sum) == sizeof(Wide) && !IS_FLOAT16<T>;
constexpr float SCALE = 0x1p-64f;
// 64-bit integers have a second sum too: the first is that of their low halves, and the second that of their high ones.
constexpr bool HAS_HALVES = IS_INTEGER && sizeof(T) == 8;
constexpr int FIRST = 0, SECOND = MAY_OVERFLOW || HAS_HALVES ? 1 : FIRST;
struct State { Sum sums[SECOND + 1]; };

DEVICE Wide neutral() { return 0; }

DEVICE State lift(Wide cell) {
  State state = {Sum(cell)};
  if (MAY_OVERFLOW) state.sums[SECOND] = cell * SCALE;
#if IS_INTEGER
  if (HAS_HALVES) state.sums[FIRST] = Sum(cell & 0xffffffffU), state.sums[SECOND] = Sum(cell >> 16 >> 16);
#endif
  return state;
}

DEVICE State merge(State earlier, State later) {
  UNROLL for (int i = FIRST; i <= SECOND; i++) earlier.sums[i] += later.sums[i];
  return earlier;
}

// This is a long division of `high * 2^32 + low`, a byte at a time. The divisor's magnitude is at most 2^53.
struct LongDivision {
  bool is_negative;
  uint64 by, quotient, rest, digits;  // These are magnitudes. The digits that are still to come down start at the top.

  DEVICE LongDivision(int64 high, int64 low, int64 divisor) {
    is_negative = (high < 0) != (divisor < 0);
    by = most(divisor, -divisor);
    digits = uint64(high < 0 ? -low : low) << 32;
    const uint64 magnitude = high < 0 ? -high - (low != 0) : high;
    quotient = magnitude / by, rest = magnitude % by;
  }
  DEVICE void next_byte() {
    rest = rest << 8 | digits >> 56, digits <<= 8;
    quotient = quotient << 8 | rest / by, rest %= by;
  }

  // Rounds the exact quotient to any type, once.
  template <class E> DEVICE E rounded() {
    if constexpr (IS_REAL<E>) {
      float64 scale = is_negative ? -0x1p32 : 0x1p32;
      for (; quotient < 1ULL << 55 && (quotient | rest | digits); scale /= 256) next_byte();
      // A last bit of 1 stands for all that is left over, so that no later rounding takes the quotient for a tie.
      quotient |= (rest | digits) != 0;
      if (sizeof(E) < 8 && quotient & 0x3ff) quotient = (quotient & ~0x3ffULL) | 0x400;  // float64 keeps this bit.
      return rounded_to<E>(float64(quotient) * scale);
    } else {
      bool overflows = false;
      for (int i = 0; i < 4; i++) overflows |= quotient >> 56 != 0, next_byte();
      const uint64 limit = is_negative ? 0 - uint64(LOWEST_OF<E>) : HIGHEST_OF<E>;
      const bool rounds_up = rest > by - rest || (rest == by - rest && quotient % 2);
      const uint64 magnitude = overflows || quotient >= limit ? limit : quotient + rounds_up;
      return E(is_negative ? 0 - magnitude : magnitude);
    }
  }
};

#if !IS_INTEGER

DEVICE Either<CONVERTS, Result, Wide> finish(State state, int64 divisor) {
  const Sum sum = state.sums[FIRST];
  const bool is_finite = sum - sum == 0;
  const Sum mean = MAY_OVERFLOW && !is_finite ? state.sums[SECOND] / Sum(divisor) / SCALE : sum / Sum(divisor);
  return rounded_to<Either<CONVERTS, Result, Wide>>(mean);
}

#else

// Returns the mean of integers of up to 32 bits in their own type, with ties to even.
DEVICE Sum nearest_quotient(Sum sum, int64 divisor) {
  const int64 magnitude = most(divisor, -divisor);  // One that a narrow sum's type cannot hold gives 0 either way.
  const Sum by = sizeof(Sum) == 4 ? least(magnitude, 0x7fffffffLL) : magnitude, number = most(sum, -sum);
  const Sum quotient = number / by, rest = number - quotient * by;
  const Sum rounded = quotient + (rest > by - rest || (rest == by - rest && quotient % 2));
  return least(most((sum < 0) == (divisor < 0) ? rounded : -rounded, Sum(LOWEST)), Sum(HIGHEST));
}

DEVICE Result finish(State state, int64 divisor) {
  if (!CONVERTS && !HAS_HALVES) return Result(Wide(nearest_quotient(state.sums[FIRST], divisor)));
  const int64 sum = state.sums[FIRST], low = sum & 0xffffffffLL;
  const int64 high = (sum >> 32) + (HAS_HALVES ? state.sums[SECOND] : 0);
  // Below these sizes, a float64 quotient lies on the same side of every narrower type's ties as the exact one does.
  if (high >= -(1 << 19) && high < 1 << 19 && most(divisor, -divisor) < 1 << 28)
    return rounded_to<Result>(float64(high * 0x100000000LL + low) / float64(divisor));
  return LongDivision(high, low, divisor).rounded<Result>();
}

#endif
