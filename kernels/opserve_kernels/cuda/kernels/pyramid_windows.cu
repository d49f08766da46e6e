// Merges each window along one axis, from a pyramid with LEVELS levels above its cells. One thread per window.

KERNEL run(const Pass pass) {
  Cell at;
  if (!pass.find_thread(at)) return;
  const Window window = pass.window();
  const Int step = window.dilation, out = pass.along(at);
  const Int first = window.is_uneven() ? window.real_start(out) : first_real(window.start(out), step);
  Int low = first / step, high = low + (most(window.real_end(out) - first, Int(0)) + step - 1) / step;

  // Both ends move inward, and their runs are kept apart, so that all are merged in scan order.
  Run left = nothing(), right = nothing();
  for (Level level(pass, at, step, first % step); low < high; level.ascend(), low /= FAN, high /= FAN) {
    const bool is_top = level.number == pass.attribute[LEVELS];
    while (low < high && (is_top || low % FAN)) left = merged(left, level[low++]);
    while (low < high && high % FAN) right = merged(level[--high], right);
  }
  if (pass.results.states.data)
    pass.results.store(at, merged(left, right));
  else
    finish(pass, at, merged(left, right));
}
