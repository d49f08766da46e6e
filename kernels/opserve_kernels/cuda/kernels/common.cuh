// Every kernel shares this file. variants.py puts a kernel's text together. The structs mirror what launches.py packs.
//
// There are no headers, barriers, shuffles or shared memory, so the tests can run the same text on a CPU.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Every access to a tensor goes through this, where the tests check its bounds and alignment.
#ifndef CHECKED
#define CHECKED(tensor_data, pointer) (pointer)
#endif

// The types have NumPy's names.
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

#ifdef __CUDA_ARCH__
DEVICE float half_to_float(uint16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE uint16 float_to_half(float value) {
  uint16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct float16 {
  uint16 bits;
  float16() = default;
  DEVICE explicit float16(float value) : bits(float_to_half(value)) {}
  DEVICE explicit operator float() const { return half_to_float(bits); }
};

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  DEVICE explicit bfloat16(float value) {
    const uint32 wide = __float_as_int(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // Ties go to even.
  }
  DEVICE explicit operator float() const { return __int_as_float(uint32(bits) << 16); }
};

// Any byte but 0 is true, which C++'s own bool does not allow.
struct boolean {
  uint8 byte;
  boolean() = default;
  DEVICE explicit boolean(int32 value) : byte(value != 0) {}
  DEVICE explicit operator int32() const { return byte != 0; }
};

using T = ELEMENT;
using Wide = WIDE;  // It holds any T exactly. Comparisons and sums use it.
using Result = RESULT;
using Index = INDEX;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;
template <class E> constexpr bool IS_FLOAT16 = false;
template <> constexpr bool IS_FLOAT16<float16> = true;
template <class E> constexpr bool IS_HALF = IS_FLOAT16<E>;
template <> constexpr bool IS_HALF<bfloat16> = true;
template <class E> constexpr bool IS_REAL = IS_HALF<E>;
template <> constexpr bool IS_REAL<float32> = true;
template <> constexpr bool IS_REAL<float64> = true;

// Returns an element as a number that C++ can compare.
template <class E> DEVICE E number_of(E element) { return element; }
DEVICE float number_of(float16 element) { return float(element); }
DEVICE float number_of(bfloat16 element) { return float(element); }
DEVICE int32 number_of(boolean element) { return int32(element); }

// These are the limits of an integer type.
template <class E> constexpr bool IS_SIGNED = E(-1) < E(0);
template <class E> constexpr uint64 HIGHEST_OF = ~0ULL >> (64 - 8 * sizeof(E) + IS_SIGNED<E>);
template <class E> constexpr int64 LOWEST_OF = IS_SIGNED<E> ? -int64(HIGHEST_OF<E>) - 1 : 0;

// Rounds a number to any type, once, with ties to even. An integer saturates, and NaN gives it 0.
template <class E> DEVICE E rounded_to(float64 number) {
  if constexpr (IS_HALF<E>) {
    // The float32 neighbour whose last bit is 1 is no tie of a half type, so rounding it again is right.
    const float nearest = float(number);
    const bool went_down = nearest < number, went_up = nearest > number;
    const int32 truncated = __float_as_int(nearest) - (number < 0 ? went_down : went_up);
    return E(went_down || went_up ? __int_as_float(truncated | 1) : nearest);
  } else if constexpr (IS_REAL<E>) {
    return E(number);
  } else {
    const float64 no_fraction = number < 0 ? -0x1p52 : 0x1p52;  // A float64 this large has no bits left for one.
    const float64 whole = number > -0x1p52 && number < 0x1p52 ? number + no_fraction - no_fraction : number;
    if (whole >= float64(HIGHEST_OF<E>)) return E(HIGHEST_OF<E>);
    return whole > float64(LOWEST_OF<E>) ? E(whole) : whole == whole ? E(LOWEST_OF<E>) : E(0);
  }
}

// An Int counts threads, and positions within one plane.
#if BITS == 32
using Int = int32;
using Unsigned = uint32;
#define MULTIPLY_HIGH __umulhi
#else
using Int = int64;
using Unsigned = uint64;
#define MULTIPLY_HIGH __umul64hi
#endif

enum { N, C, D, H, W };

template <class E> DEVICE constexpr E least(E a, E b) { return a < b ? a : b; }
template <class E> DEVICE constexpr E most(E a, E b) { return a < b ? b : a; }

struct Cell { Int n, c, z, y, x; };

// A GPU has no divide instruction, so the host works out a multiplication that does the same.
struct Divider {
  int64 value;
  uint64 magic, shift;

  // Divides a number that is not negative.
  DEVICE Int quotient(Int number) const {
    return (MULTIPLY_HIGH(Unsigned(number), Unsigned(magic)) + Unsigned(number)) >> uint32(shift);
  }
  DEVICE Int take_digit(Int& number) const {
    const Int rest = quotient(number), digit = number - rest * Int(value);
    number = rest;
    return digit;
  }
};

struct Grid {
  int64 count, channels_last;
  Divider radix[4];

  DEVICE Cell locate(Int number, bool channels_vary_fastest) const {
    Int digit[4];
    UNROLL for (int i = 0; i < 4; i++) digit[i] = radix[i].take_digit(number);
    if (channels_vary_fastest) return {number, digit[0], digit[3], digit[2], digit[1]};
    return {number, digit[3], digit[2], digit[1], digit[0]};
  }
};

enum { NONE, ZEROS, REFLECT, REPLICATE, CIRCULAR, SYMMETRIC };  // These say what padding holds.
#ifndef PADDING_MODE
#define PADDING_MODE NONE
#endif

// Returns the first tap at or after position 0, of a window that starts at `start`.
DEVICE Int first_real(Int start, Int dilation) { return start < 0 ? dilation - 1 - (-start - 1) % dilation : start; }

struct Taps { Int first, end, step; };

// A window is the host's `Axis`. With several parts to a cell it is uneven, and only what is named `real_` applies.
struct Window {
  int64 size, kernel, dilation, before, after;
  Divider stride, parts;

  DEVICE int64 extent() const { return dilation * (kernel - 1) + 1; }
  DEVICE int64 start(int64 out) const { return out * stride.value - before; }
  DEVICE Int tap(int64 out, int64 k) const { return start(out) + k * dilation; }
  DEVICE Int real_start(int64 out) const { return parts.quotient(most(start(out), 0LL)); }
  DEVICE Int real_end(int64 out) const {
    return least(Int(size), parts.quotient(most(start(out) + extent(), 0LL) + parts.value - 1));
  }
  DEVICE Taps real_taps(int64 out) const {
    return {parts.value > 1 ? real_start(out) : first_real(start(out), dilation), real_end(out), Int(dilation)};
  }
  DEVICE Taps padded_taps(int64 out) const {
    return {Int(start(out)), Int(least(start(out) + extent(), size + after)), Int(dilation)};
  }

  // Returns how many of a window's cells an average counts. A tile's spare outputs lie past the input, and get 1.
  DEVICE Int counted(Int out, bool counts_padding) const {
    const Int with_padding = least(extent(), size + after - start(out));
    return most(Int(1), counts_padding ? with_padding : real_end(out) - real_start(out));
  }

  // Returns the number of positions after which padding that wraps or mirrors repeats itself.
  DEVICE Unsigned period() const {
    return PADDING_MODE == CIRCULAR ? size : PADDING_MODE == SYMMETRIC ? 2 * size : most(1LL, 2 * size - 2);
  }
  // Returns the other place in a period that holds the same cell, where padding mirrors.
  DEVICE Int mirrored(Unsigned phase) const { return period() - phase - (PADDING_MODE == SYMMETRIC); }

  // Returns the cell that a position holds. One that holds none stays in the padding.
  DEVICE Int copied_cell(Int position) const {
    if (PADDING_MODE == NONE || PADDING_MODE == ZEROS || Unsigned(position) < Unsigned(size)) return position;
    if (PADDING_MODE == REPLICATE) return position < 0 ? 0 : size - 1;
    const Unsigned phase = position < 0 ? period() - 1 - (-1 - position) % period() : position % period();
    return phase < Unsigned(size) ? phase : mirrored(phase);
  }
};

struct Launch {
  Grid threads, cells;
  Divider multiplier;
  Window depth, height, width;  // A tile also has most of these as macros.
  int64 fixed_divisor, counts_padding;
  alignas(8) T nodata;
  alignas(8) Result result_nodata;
  alignas(8) Result nodata_neighbour;
  int64 min_count;

  DEVICE bool is_nodata(Wide cell) const { return Wide(nodata) == Wide(nodata) ? cell == Wide(nodata) : cell != cell; }
  // Moves a result that equals nodata to the next value, so that data does not become a hole.
  DEVICE Result off_nodata(Result result) const {
    return number_of(result) == number_of(result_nodata) ? nodata_neighbour : result;
  }

  DEVICE int64 cells_in(const Cell& out, bool padding_too) const {
    return depth.counted(out.z, padding_too) * height.counted(out.y, padding_too) * width.counted(out.x, padding_too);
  }
  DEVICE int64 divisor_of(const Cell& out) const {
    return fixed_divisor ? fixed_divisor : cells_in(out, counts_padding);
  }

  DEVICE Cell copied_cell(const Cell& at) const {
    return {at.n, at.c, depth.copied_cell(at.z), height.copied_cell(at.y), width.copied_cell(at.x)};
  }

  // Returns the input cell under one tap of a convolution's window.
  DEVICE Cell cell_under(const Cell& out, const Cell& tap) const {
    const Int channel = multiplier.quotient(out.c);
    return copied_cell({out.n, channel, depth.tap(out.z, tap.z), height.tap(out.y, tap.y), width.tap(out.x, tap.x)});
  }

  // Returns point `number` of `cells`, on the channel of `thread`.
  DEVICE Cell cell(Int number, const Cell& thread) const {
    Cell found = cells.locate(number, false);
    found.c = thread.c;
    return found;
  }

  // Finds where a flat index points in the plane of `thread`, which `cells` numbers. Returns false if that is outside.
  DEVICE bool follow(int64 index, const Cell& thread, Cell& target) const {
    if (index < 0 || index >= cells.count) return false;
    target = cell(index, thread);
    target.n = thread.n;
    return true;
  }
};

// A tensor is (N, C, D, H, W), with strides in elements. One that was left out has null data.
template <class E> struct Tensor {
  E* data;
  int64 size[5], stride[5];

  DEVICE bool has(int axis, Int position) const { return Unsigned(position) < Unsigned(size[axis]); }
  DEVICE bool has(const Cell& at) const { return has(D, at.z) && has(H, at.y) && has(W, at.x); }
  DEVICE Int flat(Int z, Int y, Int x) const { return (z * Int(size[H]) + y) * Int(size[W]) + x; }
  DEVICE int64 plane(int64 n, int64 c) const { return n * stride[N] + c * stride[C]; }
  DEVICE Int within(Int z, Int y, Int x) const { return z * Int(stride[D]) + y * Int(stride[H]) + x * Int(stride[W]); }

  template <class Unit> DEVICE Unit& as(E* address) const { return *CHECKED(data, reinterpret_cast<Unit*>(address)); }
  DEVICE E& operator[](int64 offset) const { return as<E>(data + offset); }
  DEVICE E& operator[](const Cell& at) const {
    return (*this)[plane(at.n, at.c) + at.z * stride[D] + at.y * stride[H] + at.x * stride[W]];
  }
  DEVICE Wide or_zero(const Cell& at) const { return has(at) ? Wide((*this)[at]) : 0; }
};
