// Pooling large windows one axis at a time. Level 1 of a pyramid merges each FAN cells along the axis, level 2 each FAN
// of those, and so on. Any window is then a few runs of each level, so no thread scans one alone.
//
// Dilated taps have a pyramid for each phase: run r of a level lies at r * dilation + phase. The levels lie end to end.
// The reduction comes before this file, and defines `State`, `Run`, `nothing`, `merged` and `finish`.

constexpr int FAN = 8;
enum { AXIS = 2, LEVELS };  // the attributes after the reduction's

// A tensor of runs. Without indices there are no positions.
struct Runs {
  Tensor<State> states;
  Tensor<int64> positions;

  DEVICE Run operator[](const Cell& at) const { return {states[at], positions.data ? positions[at] : 0}; }
  DEVICE void store(const Cell& at, const Run& run) const {
    states[at] = run.state;
    if (positions.data) positions[at] = run.position;
  }
};

// Level 0 is the input in the first pass, and the results of the pass before in the others.
struct Pass : Arguments {
  Runs earlier, pyramid, results;

  DEVICE Window window() const { return attribute[AXIS] == D ? depth : attribute[AXIS] == H ? height : width; }
  DEVICE Int along(const Cell& at) const { return attribute[AXIS] == D ? at.z : attribute[AXIS] == H ? at.y : at.x; }
  DEVICE Cell moved(const Cell& at, Int to) const {
    return {at.n, at.c, attribute[AXIS] == D ? to : at.z, attribute[AXIS] == H ? to : at.y,
            attribute[AXIS] == W ? to : at.x};
  }
};

// One level, for the line of cells through `at`.
struct Level {
  const Pass& pass;
  const Cell at;
  const Int step, phase;
  Int number = 0, start = 0, length;

  DEVICE Level(const Pass& pass, const Cell& at, Int step, Int phase)
      : pass(pass), at(at), step(step), phase(phase), length((pass.window().size + step - 1) / step) {}

  DEVICE void ascend() { start += number++ ? length * step : 0, length /= FAN; }
  DEVICE Cell cell(Int run) const { return pass.moved(at, start + run * step + phase); }
  DEVICE Run operator[](Int run) const {
    const Cell place = cell(run);
    if (number) return pass.pyramid[place];
    if (pass.earlier.states.data) return pass.earlier[place];
    return {State(Wide(pass.input[place])), pass.input.flat(place.z, place.y, place.x)};
  }
};
