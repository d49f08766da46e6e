// What a kernel needs from CUDA, for g++. This goes before the kernel's text, and launcher.hpp after it.

#define __device__
#define __global__
#define __forceinline__ inline
#define memcpy __builtin_memcpy
#define sqrt __builtin_sqrt

using Address = unsigned long long;

static thread_local struct { unsigned x, y; } blockIdx, gridDim, blockDim, threadIdx;

static inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
static inline unsigned __umulhi(unsigned a, unsigned b) { return Address(a) * b >> 32; }
static inline Address __umul64hi(Address a, Address b) { return (unsigned __int128)a * b >> 64; }
static inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

// As in CUDA, there is none for floating point.
static inline void atomicMax(unsigned* at, unsigned value) { *at = *at < value ? value : *at; }
static inline void atomicMax(Address* at, Address value) { *at = *at < value ? value : *at; }

enum Status { SUCCESS, INVALID_VALUE, ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716 };

struct Allocation { Address begin, end; };
static thread_local const Allocation* allocations;  // ends with an empty one
static thread_local Status status;

// g++ calls these when signed arithmetic overflows, which the CUDA compiler assumes never happens.
#define ON_OVERFLOW(operation, ...) \
  extern "C" void __ubsan_handle_##operation##_overflow(__VA_ARGS__) { \
    status = ILLEGAL_INSTRUCTION; \
  }
ON_OVERFLOW(add, void*, void*, void*)
ON_OVERFLOW(sub, void*, void*, void*)
ON_OVERFLOW(mul, void*, void*, void*)
ON_OVERFLOW(divrem, void*, void*, void*)
ON_OVERFLOW(negate, void*, void*)

// An access must be aligned, and stay within the very allocation that its tensor starts in.
// A bad one is recorded and sent somewhere harmless.
static void* check_access(Address tensor, Address at, Address bytes) {
  alignas(16) static thread_local char harmless[16];
  const Allocation* home = allocations;
  while (home->end && !(home->begin <= tensor && tensor < home->end)) home++;
  if (at < home->begin || at >= home->end || bytes > home->end - at) return status = ILLEGAL_ADDRESS, harmless;
  if (at % bytes) return status = MISALIGNED_ADDRESS, harmless;
  return (void*)at;
}

#define CHECKED(tensor_data, pointer) \
  static_cast<decltype(pointer)>(check_access(Address(tensor_data), Address(pointer), sizeof *(pointer)))
