// The mode is the commonest cell, and of equals the smallest. Each scan finds the next value up, and counts its copies.

using Arguments = Pooling;

DEVICE Wide select(const Arguments& args, const Cell& out, int64 count) {
  Wide mode = 0, previous = 0;
  for (int64 seen = 0, most_copies = 0; count - seen > most_copies;) {
    Wide next = HIGHEST;
    int64 copies = 0;
    args.scan(out, [&](T cell, Int) {
      if (seen && Wide(cell) <= previous) return;
      if (Wide(cell) < next) next = Wide(cell), copies = 0;
      copies += Wide(cell) == next;
    });
    if (copies > most_copies) mode = next, most_copies = copies;
    previous = next, seen += copies;
  }
  return mode;
}
