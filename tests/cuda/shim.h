// CUDA's built-in variables and functions, for g++. Each thread of a block is a fibre of shim.cpp.
#define __device__ static
#define __global__
#define __shared__ static
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads)

extern "C" {
struct Dim { unsigned x; };
extern Dim threadIdx, blockIdx, blockDim, gridDim;
void shim_barrier(int line);
unsigned long long shim_shuffle_down(unsigned mask, unsigned long long bits, int offset, int line);

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(sqrt) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(lgamma)
BINARY(copysign) BINARY(fmod) BINARY(hypot) BINARY(nextafter) BINARY(atan2) BINARY(pow)
double fma(double, double, double);
float fmaf(float, float, float);
}
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }

#define __syncthreads() shim_barrier(__LINE__)
#define __shfl_down_sync(mask, x, offset) shuffle_down(mask, x, offset, __LINE__)
template <class T> T shuffle_down(unsigned mask, T x, int offset, int line) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "CUDA shuffles 32 or 64 bits");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = shim_shuffle_down(mask, bits, offset, line);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

// Fibres never interrupt each other, so plain updates are atomic.
template <class T> T atomicAdd(T* p, T x) { T old = *p; *p += x; return old; }
template <class T> T atomicMax(T* p, T x) { T old = *p; if (x > old) *p = x; return old; }
template <class T> T atomicCAS(T* p, T seen, T x) { T old = *p; if (old == seen) *p = x; return old; }
