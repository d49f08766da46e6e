// What an average divides each window's sum by.

enum { FIXED_DIVISOR, COUNTS_PADDING };  // the attributes

// How many cells count in one window along an axis. A tile's spare outputs lie past the input, and get 1.
DEVICE Int counted(const Launch& args, const Window& window, Int out) {
  const Int with_padding = least(window.extent(), window.size + window.after - window.start(out));
  return most(Int(1), args.attribute[COUNTS_PADDING] ? with_padding : window.real_end(out) - window.real_start(out));
}

DEVICE int64 divisor_of(const Launch& args, const Cell& out) {
  if (args.attribute[FIXED_DIVISOR]) return args.attribute[FIXED_DIVISOR];
  return counted(args, args.depth, out.z) * counted(args, args.height, out.y) * counted(args, args.width, out.x);
}
