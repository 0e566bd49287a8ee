/* The kernels for each instruction set, and the choice among them. */
#include "tape.h"

#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNUSED __attribute__((unused))
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define RETURN_SHUFFLED(Vector, lanes, a, b, index)                         \
    Vector picked = a;                                                      \
    _Pragma("unroll") for (size_t i = 0; i < (lanes); i++)                  \
        picked[i] = index[i] < (lanes) ? a[index[i]] : b[index[i] - (lanes)]; \
    return picked
#else
#define RETURN_SHUFFLED(Vector, lanes, a, b, index) return __builtin_shuffle(a, b, index)
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

INLINE float as_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t as_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE int is_power_of_two(int64_t number)
{
    return !(number & (number - 1));
}

/* Drop the low `shift` bits, rounding to the nearest and ties to even. */
INLINE uint32_t rounded(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

INLINE float from_f16(uint16_t half)
{
    uint32_t size = half & 0x7fffu;
    uint32_t bits = size < 0x0400   ? as_bits((float)(int32_t)size * 0x1p-24f)
                    : size < 0x7c00 ? (size << 13) + (112u << 23)
                                    : size << 13 | 0x7f800000;
    return as_float(bits | (half & 0x8000u) << 16);
}

INLINE uint16_t to_f16(float value)
{
    uint32_t bits = as_bits(value), size = bits & 0x7fffffff;
    /* Near 0.5 a float's last bit is worth 2^-24, so adding 0.5 rounds to a subnormal float16. */
    uint32_t half = size < 113u << 23    ? as_bits(as_float(size) + 0.5f) - as_bits(0.5f)
                    : size < 143u << 23  ? rounded(size - (112u << 23), 13)
                    : size <= 0x7f800000 ? 0x7c00
                                         : 0x7e00;
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

/* For 1 < n: the largest s with 2^s < n. */
INLINE int bits_below(int64_t n)
{
    return 63 - __builtin_clzll((uint64_t)n - 1);
}

/* Returns m such that x * m >> 16 equals x / divisor for every byte x. The divisor is capped at
 * 256, since from there on every quotient is 0. */
INLINE uint16_t byte_magic(int64_t divisor)
{
    return (uint16_t)(0xffff / (divisor < 256 ? divisor : 256) + 1);
}

#define OWN(name) baseline_##name
#define TARGET
#define WIDTH 16
#include "kernels.h"

#ifdef __x86_64__
#define OWN(name) avx2_##name
#define TARGET __attribute__((target("avx2,f16c")))
#define WIDTH 32
#include "kernels.h"

#define OWN(name) avx512_##name
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define WIDTH 64
#include "kernels.h"
#endif

const arb_kernel *arb_kernels(int type, int widest)
{
#ifdef __x86_64__
    if (widest >= 64 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return avx512_kernels[type];
    if (widest >= 32 && __builtin_cpu_supports("avx2")) /* AVX2 implies F16C */
        return avx2_kernels[type];
#endif
    return baseline_kernels[type];
}

void arb_streamed(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}
