/* Element-wise kernels: plain loops that the compiler vectorises once per instruction set.
 * They round after every operation and propagate NaN, as torch does, so both executors agree. */
#include "core.h"

#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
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

/* Drop the low `shift` bits, rounding to the nearest and ties to even. */
INLINE uint32_t rounded(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

INLINE float from_bf16(uint16_t bits)
{
    return as_float((uint32_t)bits << 16);
}

INLINE uint16_t to_bf16(float value)
{
    return value != value ? 0x7fc0 : (uint16_t)rounded(as_bits(value), 16);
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
    /* Beside 0.5 a float's last bit is worth 2^-24, so that sum rounds a subnormal half. */
    uint32_t half = size < 113u << 23    ? as_bits(as_float(size) + 0.5f) - as_bits(0.5f)
                    : size < 143u << 23  ? rounded(size - (112u << 23), 13)
                    : size <= 0x7f800000 ? 0x7c00
                                         : 0x7e00;
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

#define SAME(x) (x)
/* name, stored as, compared as, added as (unsigned, so that overflow wraps), load, store */
#define TYPES(X, isa)                                        \
    X(isa, F32, float, float, float, SAME, SAME)             \
    X(isa, F64, double, double, double, SAME, SAME)          \
    X(isa, F16, uint16_t, float, float, from_f16, to_f16)    \
    X(isa, BF16, uint16_t, float, float, from_bf16, to_bf16) \
    X(isa, I32, int32_t, int32_t, uint32_t, SAME, SAME)      \
    X(isa, I64, int64_t, int64_t, uint64_t, SAME, SAME)      \
    X(isa, I8, int8_t, int8_t, uint8_t, SAME, SAME)          \
    X(isa, U8, uint8_t, uint8_t, uint8_t, SAME, SAME)

#define KERNEL(isa, name, T, V, load, result)                                              \
    TARGET_##isa static void isa##name(void *out, const void *a, const void *b, size_t bytes) \
    {                                                                                      \
        INDEPENDENT for (size_t i = 0; i < bytes / sizeof(T); i++)                         \
        {                                                                                  \
            V x = load(((const T *)a)[i]), y = load(((const T *)b)[i]);                    \
            ((T *)out)[i] = (T)(result);                                                   \
        }                                                                                  \
    }
#define KERNELS(isa, type, T, V, W, load, store)                       \
    KERNEL(isa, type##sum, T, V, load, store((W)x + (W)y))             \
    KERNEL(isa, type##prod, T, V, load, store((W)x *(W)y))             \
    KERNEL(isa, type##min, T, V, load, store(x < y || x != x ? x : y)) \
    KERNEL(isa, type##max, T, V, load, store(x > y || x != x ? x : y))
#define ENTRY(isa, type, ...) \
    [type] = {isa##type##sum, isa##type##prod, isa##type##min, isa##type##max},
#define INSTRUCTION_SET(isa) \
    TYPES(KERNELS, isa) static const arb_kernel isa[ARB_TYPES][ARB_OPS] = {TYPES(ENTRY, isa)};

#define TARGET_baseline
INSTRUCTION_SET(baseline)
#ifdef __x86_64__
#define TARGET_avx2 __attribute__((target("avx2")))
#define TARGET_avx512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
INSTRUCTION_SET(avx2)
INSTRUCTION_SET(avx512)
#endif

arb_kernel arb_kernel_for(int type, int op)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return avx512[type][op];
    if (__builtin_cpu_supports("avx2"))
        return avx2[type][op];
#endif
    return baseline[type][op];
}

void arb_stream(char *to, const char *from, size_t bytes)
{
#ifdef __x86_64__
    for (; bytes && (uintptr_t)to % 16; bytes--)
        *to++ = *from++;
    for (; bytes >= 16; to += 16, from += 16, bytes -= 16)
        _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)from));
#endif
    if (bytes)
        memcpy(to, from, bytes);
}

void arb_streamed(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

/* Integers divide toward zero, as NCCL's average does. */
void arb_divide(int type, void *data, size_t bytes, int64_t divisor)
{
#define DIVISION(isa, name, T, V, W, load, store)                                \
    case name:                                                                   \
        for (size_t i = 0; i < bytes / sizeof(T); i++)                           \
            ((T *)data)[i] = (T)store((V)load(((T *)data)[i]) / divisor);        \
        break;
    switch (type) {
        TYPES(DIVISION, baseline)
    }
}
