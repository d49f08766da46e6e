// The maximum is the greatest cell. In scan order it is the first of equals, but the last NaN.

using State = Wide;

DEVICE Wide neutral() { return LOWEST; }
DEVICE bool replaces(State later, State earlier) { return later > earlier || later != later; }

DEVICE State lift(Wide cell) { return cell; }
DEVICE State merge(State earlier, State later) { return replaces(later, earlier) ? later : earlier; }
DEVICE Wide finish(State state, int64) { return state; }
