// This kernel does any step of arithmetic, with one thread for each cell. The operation and the types are arguments,
// so it is compiled once. All threads take the same branches for them.
//
// Floats are computed in float64, and rounded once more. For one operation on narrower floats, that gives the bits of
// their own arithmetic, since float64 has more than twice their digits.

// These two lists are in the order of Python's `Operation` and `ALL_DTYPES`.
enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, WHERE, ASTYPE };
enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, UINT8, INT8, UINT16, INT16, UINT32, INT32, UINT64, INT64, BOOL };

struct Arguments : Launch {
  Tensor<uint8> input, other, condition, output;  // Their strides count elements of their own types.
  Tensor<int32> flag;
  int64 operation, uses_floats;
  int64 input_type, other_type, output_type;
  uint64 input_number, other_number, condition_number;  // These are the bits of the operands that have no data.
};

// An integer of any type is a sign and a magnitude. The magnitude saturates, at or past the limit of every type.
struct Integer {
  bool is_negative;
  uint64 magnitude;

  DEVICE Integer negated() const { return {!is_negative, magnitude}; }
  DEVICE Integer plus(Integer other) const {
    if (is_negative == other.is_negative) return {is_negative, magnitude + least(other.magnitude, ~magnitude)};
    if (magnitude < other.magnitude) return {other.is_negative, other.magnitude - magnitude};
    return {is_negative, magnitude - other.magnitude};
  }
  DEVICE Integer times(Integer other) const {
    const bool overflows = __umul64hi(magnitude, other.magnitude) != 0;
    return {is_negative != other.is_negative, overflows ? ~0ULL : magnitude * other.magnitude};
  }
  DEVICE int sign() const { return magnitude == 0 ? 0 : is_negative ? -1 : 1; }
  DEVICE float64 as_float() const { return sign() < 0 ? -float64(magnitude) : float64(magnitude); }
  // Bits that float64 would lose make its last bit 1, so that rounding it again to a narrower float is right.
  DEVICE float64 as_odd_float() const {
    const uint64 sticky = (magnitude | ((magnitude & 0x7ff) + 0x7ff)) & ~0x7ffULL;
    return Integer{is_negative, magnitude >> 53 ? sticky : magnitude}.as_float();
  }
  template <class E> DEVICE E saturated() const {
    return is_negative ? E(0 - least(magnitude, 0 - uint64(LOWEST_OF<E>))) : E(least(magnitude, HIGHEST_OF<E>));
  }
};

// A number is a float, or an integer that is also given as the nearest float.
struct Number {
  float64 real;
  Integer integer;
};

template <class E> DEVICE E& cell_of(const Tensor<uint8>& tensor, const Cell& at) {
  const int64 offset =
      tensor.plane(at.n, at.c) + at.z * tensor.stride[D] + at.y * tensor.stride[H] + at.x * tensor.stride[W];
  return tensor.as<E>(tensor.data + offset * int64(sizeof(E)));
}

template <class E> DEVICE Number read_as(const Tensor<uint8>& tensor, const Cell& at, uint64 bits) {
  E element;
  if (tensor.data) element = cell_of<E>(tensor, at);
  else memcpy(&element, &bits, sizeof(E));
  const auto value = number_of(element);
  if constexpr (IS_REAL<E>) {
    return {float64(value), {}};
  } else {
    const bool is_negative = !(value > 0) && value != 0;
    return {float64(value), {is_negative, is_negative ? 0 - uint64(value) : uint64(value)}};
  }
}

template <class E> DEVICE void write_as(const Arguments& args, const Cell& at, const Number& result) {
  E& cell = cell_of<E>(args.output, at);
  if constexpr (IS_REAL<E>) {
    if (args.uses_floats) cell = rounded_to<E>(result.real);
    else cell = rounded_to<E>(sizeof(E) == 8 ? result.integer.as_float() : result.integer.as_odd_float());
  } else {
    if (args.uses_floats && result.real != result.real) args.flag[0] = 1;
    cell = args.uses_floats ? rounded_to<E>(result.real) : result.integer.saturated<E>();
  }
}

#define FOR_EACH_TYPE(CASE)                                                                                  \
  CASE(FLOAT16, float16) CASE(BFLOAT16, bfloat16) CASE(FLOAT32, float32) CASE(FLOAT64, float64)              \
  CASE(UINT8, uint8) CASE(INT8, int8) CASE(UINT16, uint16) CASE(INT16, int16) CASE(UINT32, uint32)           \
  CASE(INT32, int32) CASE(UINT64, uint64) CASE(INT64, int64)

DEVICE Number read_operand(const Tensor<uint8>& tensor, const Cell& at, int64 type, uint64 bits) {
#define READ(TYPE, E) case TYPE: return read_as<E>(tensor, at, bits);
  switch (type) { FOR_EACH_TYPE(READ) }
  return read_as<boolean>(tensor, at, bits);
}

template <class E> DEVICE bool compared(int64 operation, E left, E right) {
  switch (operation) {
    case EQUAL: return left == right;
    case NOT_EQUAL: return left != right;
    case LESS: return left < right;
    case LESS_EQUAL: return left <= right;
    case GREATER: return left > right;
    default: return left >= right;
  }
}

DEVICE Number computed(const Arguments& args, const Cell& at) {
  const Number left = read_operand(args.input, at, args.input_type, args.input_number);
  const Number right = read_operand(args.other, at, args.other_type, args.other_number);
  switch (args.operation) {
    case ADD: return {left.real + right.real, left.integer.plus(right.integer)};
    case SUBTRACT: return {left.real - right.real, left.integer.plus(right.integer.negated())};
    case MULTIPLY: return {left.real * right.real, left.integer.times(right.integer)};
    case DIVIDE: return {left.real / right.real, {}};
    case WHERE: return read_as<boolean>(args.condition, at, args.condition_number).integer.magnitude ? left : right;
    case ASTYPE: return left;
  }
  const bool holds = args.uses_floats ? compared(args.operation, left.real, right.real)
                                      : compared(args.operation, left.integer.plus(right.integer.negated()).sign(), 0);
  return {0, {false, holds}};
}

DEVICE void work(const Arguments& args, const Cell& at) {
  const Number result = computed(args, at);
#define WRITE(TYPE, E) case TYPE: return write_as<E>(args, at, result);
  switch (args.output_type) { FOR_EACH_TYPE(WRITE) }
  cell_of<uint8>(args.output, at) = result.integer.sign() > 0;
}
