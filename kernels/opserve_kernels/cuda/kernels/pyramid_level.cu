// Builds a pyramid's level number LEVELS from the one below. One thread per run.

KERNEL run(const Pass pass) {
  Cell at;
  if (!pass.find_thread(at)) return;
  const Int step = pass.window().dilation, run = pass.along(at) / step;
  Level level(pass, at, step, pass.along(at) % step);
  while (level.number + 1 < pass.attribute[LEVELS]) level.ascend();
  Run total = nothing();
  UNROLL for (int i = 0; i < FAN; i++)
    if (level.number || (run * FAN + i) * step + level.phase < pass.window().size)
      total = merged(total, level[run * FAN + i]);
  level.ascend();
  pass.pyramid.store(level.cell(run), total);
}
