// The quantile of n cells is the one at rank floor(q * (n - 1)), or NaN if one of them is.
// Each scan settles one bit of that cell's key, from the highest down.

struct Arguments : Pooling {
  float64 q;
};

constexpr uint64 TOP_BIT = 1ULL << (8 * sizeof(T) - 1);

// Keys have the order of their cells, with -0.0 below +0.0.
DEVICE uint64 key_of(T cell) {
  if (IS_INTEGER) return uint64(Wide(cell)) - uint64(Wide(LOWEST));
  uint64 bits = 0;
  memcpy(&bits, &cell, sizeof cell);
  return bits & TOP_BIT ? ~bits & (TOP_BIT - 1) : bits | TOP_BIT;
}

DEVICE Wide select(const Arguments& args, const Cell& out, int64 count) {
  const int64 rank = int64(args.q * float64(most(count - 1, 0LL)));
  uint64 key = 0;
  ROLLED for (uint64 bit = TOP_BIT; bit; bit >>= 1) {
    int64 below = 0;
    args.scan(out, [&](T cell, Int) { below += key_of(cell) < (key | bit); });
    if (below <= rank) key |= bit;
  }
  Wide quantile = 0;
  args.scan(out, [&](T cell, Int) {
    if (Wide(cell) != Wide(cell) || (key_of(cell) == key && quantile == quantile)) quantile = Wide(cell);
  });
  return quantile;
}
