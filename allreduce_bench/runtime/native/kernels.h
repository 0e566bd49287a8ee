/* The element-wise kernels. reduce.c includes this once for each instruction set, with OWN(name)
 * for its names, TARGET for its functions and WIDTH for the bytes in its vectors.
 *
 * They propagate NaN as torch does, and runtime/folds.py rounds where they do, so both executors
 * agree. */
#define KERNEL(name)                                                                          \
    TARGET static void OWN(name)(void *out, const void *a, const void *b, size_t bytes,       \
                                 UNUSED int64_t number, UNUSED const struct arb_recipe *recipe)
#define HELPER TARGET static inline __attribute__((always_inline))

/* Types that the processor computes in: plain loops, which the compiler vectorises. */

#define LOOP(T, result)                                         \
    INDEPENDENT for (size_t i = 0; i < bytes / sizeof(T); i++) \
    {                                                           \
        const T x = ((const T *)a)[i], y = ((const T *)b)[i];   \
        (void)y;                                                \
        ((T *)out)[i] = (T)(result);                            \
    }
/* Integers add and multiply as W, which is unsigned, so that overflow wraps. */
#define PLAIN(type, T, W)                                     \
    KERNEL(type##_SUM) { LOOP(T, (W)x + (W)y) }               \
    KERNEL(type##_PROD) { LOOP(T, (W)x * (W)y) }              \
    KERNEL(type##_MIN) { LOOP(T, x < y || x != x ? x : y) }   \
    KERNEL(type##_MAX) { LOOP(T, x > y || x != x ? x : y) }
/* For a power of two, multiplying by the reciprocal gives the same bits as dividing, but faster. */
#define REAL(type, T)                                        \
    PLAIN(type, T, T)                                        \
    KERNEL(type##_SHARE)                                     \
    {                                                        \
        const T divisor = (T)number, reciprocal = 1 / divisor; \
        if (is_power_of_two(number))                         \
            LOOP(T, x * reciprocal)                          \
        else                                                 \
            LOOP(T, x / divisor)                             \
    }
REAL(F32, float)
REAL(F64, double)
PLAIN(I32, int32_t, uint32_t)
PLAIN(I64, int64_t, uint64_t)
PLAIN(I8, int8_t, uint8_t)
PLAIN(U8, uint8_t, uint8_t)

/* Integers divide toward zero, by a multiplication after Granlund and Montgomery. `number` > 1. */

KERNEL(U8_SHARE)
{
    const uint16_t magic = byte_magic(number);
    LOOP(uint8_t, (uint32_t)x * magic >> 16)
}

HELPER uint8_t OWN(signed_as)(int8_t x, uint8_t size)
{
    return (uint8_t)(x < 0 ? -size : size);
}

KERNEL(I8_SHARE)
{
    const uint16_t magic = byte_magic(number);
    LOOP(int8_t, OWN(signed_as)(x, (uint32_t)(uint8_t)OWN(signed_as)(x, x) * magic >> 16))
}

/* A double is precise enough. The reciprocal is made slightly too large, so that an exact quotient
 * never rounds to just below its integer. The excess is too small to change any other quotient. */
KERNEL(I32_SHARE)
{
    const double share = (1 + 0x1p-40) / number;
    LOOP(int32_t, x * share)
}

KERNEL(I64_SHARE)
{
#if WIDTH == 64
    /* Divide in doubles, in two steps. The first quotient is slightly too low. Its remainder fits
     * in 32 bits, and the remainder's quotient is then added. */
    const double low = (1 - 0x1p-50) / number, high = (1 + 0x1p-40) / number;
    const __m512i divisor = _mm512_set1_epi64(number);
    (void)b;
    for (size_t at = 0; at < bytes; at += WIDTH) {
        const __mmask8 lanes = bytes - at < WIDTH ? (1 << (bytes - at) / 8) - 1 : 0xff;
        const __m512i x = _mm512_maskz_loadu_epi64(lanes, (char *)a + at), size = _mm512_abs_epi64(x);
        const __m512i most = _mm512_cvttpd_epu64(_mm512_cvtepu64_pd(size) * low);
        const __m512i left = _mm512_maskz_sub_epi32(0x5555, size, _mm512_mul_epu32(most, divisor));
        const __m512i all = most + _mm512_cvttpd_epi64(_mm512_cvtepi64_pd(left) * high);
        const __mmask8 negative = _mm512_movepi64_mask(x);
        _mm512_mask_storeu_epi64((char *)out + at, lanes,
                                 _mm512_mask_sub_epi64(all, negative, (__m512i){0}, all));
    }
#else
    const int shift = bits_below(number);
    const int64_t magic = (int64_t)(((unsigned __int128)1 << (64 + shift)) / (uint64_t)number + 1);
    LOOP(int64_t, ((x + (int64_t)((__int128)x * magic >> 64)) >> shift) - (x >> 63))
#endif
}

/* 16-bit floats are converted to 32-bit floats for arithmetic, a `Run` of two vectors at a time. */

#define Reals OWN(Reals)
#define Words OWN(Words)
#define Run OWN(Run)
typedef float Reals __attribute__((vector_size(WIDTH)));
typedef uint32_t Words __attribute__((vector_size(WIDTH)));
typedef struct {
    Reals one, other;
} Run;

HELPER Run OWN(load_BF16)(const char *from)
{
    Words bits;
    memcpy(&bits, from, WIDTH);
    return (Run){(Reals)(bits << 16), (Reals)(bits & 0xffff0000)};
}

/* Rounds both vectors at once: `kept` holds the high half of each float, `dropped` the low half.
 * A NaN needs no care: its low half is zero, so rounding carries nothing out of it. */
HELPER void OWN(store_BF16)(char *to, Run values)
{
    typedef int16_t Shorts __attribute__((vector_size(WIDTH)));
    const Words one = (Words)values.one, other = (Words)values.other;
    const Shorts kept = (Shorts)(one >> 16 | (other & 0xffff0000));
    const Shorts dropped = (Shorts)(((one & 0xffff) | other << 16) ^ 0x80008000);
    const Shorts bits = kept - ((dropped | (kept & 1)) > 0);
    memcpy(to, &bits, WIDTH);
}

#define Halves OWN(Halves)
typedef uint16_t Halves __attribute__((vector_size(WIDTH / 2), aligned(1), may_alias));

HELPER Reals OWN(widened)(Halves bits)
{
#if WIDTH == 64
    return _mm512_cvtph_ps((__m256i)bits);
#elif WIDTH == 32
    return _mm256_cvtph_ps((__m128i)bits);
#else
    return (Reals){from_f16(bits[0]), from_f16(bits[1]), from_f16(bits[2]), from_f16(bits[3])};
#endif
}

HELPER Halves OWN(narrowed)(Reals x)
{
#if WIDTH == 64
    return (Halves)_mm512_cvtps_ph(x, 0);
#elif WIDTH == 32
    return (Halves)_mm256_cvtps_ph(x, 0);
#else
    return (Halves){to_f16(x[0]), to_f16(x[1]), to_f16(x[2]), to_f16(x[3])};
#endif
}

HELPER Run OWN(load_F16)(const char *from)
{
    return (Run){OWN(widened)(((const Halves *)from)[0]), OWN(widened)(((const Halves *)from)[1])};
}

HELPER void OWN(store_F16)(char *to, Run values)
{
    ((Halves *)to)[0] = OWN(narrowed)(values.one), ((Halves *)to)[1] = OWN(narrowed)(values.other);
}

#define ON_RUNS(type, op, result)                                                            \
    HELPER Reals OWN(type##_##op##_of)(Reals x, UNUSED Reals y, UNUSED int64_t number)       \
    {                                                                                        \
        return result;                                                                       \
    }                                                                                        \
    HELPER void OWN(type##_##op##_run)(char *out, const char *a, const char *b, int64_t number) \
    {                                                                                        \
        const Run x = OWN(load_##type)(a), y = OWN(load_##type)(b);                          \
        OWN(store_##type)(out, (Run){OWN(type##_##op##_of)(x.one, y.one, number),            \
                                     OWN(type##_##op##_of)(x.other, y.other, number)});      \
    }                                                                                        \
    KERNEL(type##_##op) { ON_TWO(OWN(type##_##op##_run), number) }

/* Applies `run` to each vector's worth of two sources. A short last vector is zero-padded. */
#define ON_TWO(run, extra)                                                \
    const size_t rest = bytes % WIDTH, end = bytes - rest;                \
    for (size_t at = 0; at < end; at += WIDTH)                            \
        run((char *)out + at, (char *)a + at, (char *)b + at, extra);     \
    if (rest) {                                                           \
        char x[WIDTH] = {0}, y[WIDTH] = {0};                              \
        memcpy(x, (char *)a + end, rest), memcpy(y, (char *)b + end, rest); \
        run(x, x, y, extra), memcpy((char *)out + end, x, rest);          \
    }

/* Maps the bits `x` of a 16-bit float to an integer, so that a larger float gives a larger integer, and adds
 * `shift`. No conversion is needed: the magnitudes of floats have the same order when read as integers. */
HELPER int16_t OWN(order_of)(int16_t x, int16_t shift)
{
    const int16_t if_negative = (int16_t)(INT16_MIN + shift - x), otherwise = (int16_t)(x + shift);
    return x < 0 ? if_negative : otherwise;
}

/* These two return the minimum and the maximum of two 16-bit floats, or a NaN if either float is one. In the
 * order of order_of(), NaNs lie beyond both infinities. For the minimum, the order is shifted until
 * +infinity is the largest integer. The NaNs beyond it then wrap round and become the smallest. The maximum
 * does the same with -infinity. */
HELPER int16_t OWN(lesser)(int16_t x, int16_t y, int16_t infinity)
{
    return OWN(order_of)(x, INT16_MAX - infinity) < OWN(order_of)(y, INT16_MAX - infinity) ? x : y;
}

HELPER int16_t OWN(greater)(int16_t x, int16_t y, int16_t infinity)
{
    return OWN(order_of)(x, INT16_MIN + infinity) > OWN(order_of)(y, INT16_MIN + infinity) ? x : y;
}

#define NARROW(type, infinity)                                                        \
    ON_RUNS(type, SUM, x + y)                                                         \
    ON_RUNS(type, PROD, x * y)                                                        \
    ON_RUNS(type, SHARE, is_power_of_two(number) ? x * (1.0f / number) : x / (float)number) \
    KERNEL(type##_MIN) { LOOP(int16_t, OWN(lesser)(x, y, infinity)) }                 \
    KERNEL(type##_MAX) { LOOP(int16_t, OWN(greater)(x, y, infinity)) }
NARROW(F16, 0x7c00)
NARROW(BF16, 0x7f80)

KERNEL(UNCACHED_COPY)
{
    char *to = out;
    const char *from = a;
    (void)b;
#ifdef __x86_64__
    const size_t unaligned = -(uintptr_t)to % WIDTH;
    if (unaligned && unaligned <= bytes)
        memcpy(to, from, unaligned), to += unaligned, from += unaligned, bytes -= unaligned;
    for (; bytes >= WIDTH; to += WIDTH, from += WIDTH, bytes -= WIDTH)
#if WIDTH == 64
        _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
#elif WIDTH == 32
        _mm256_stream_si256((__m256i *)to, _mm256_loadu_si256((const __m256i *)from));
#else
        _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)from));
#endif
#endif
    if (bytes)
        memcpy(to, from, bytes);
}

#include "wide.h"

#define ALL(type)                                                                                \
    OWN(type##_SUM), OWN(type##_PROD), OWN(type##_MIN), OWN(type##_MAX), OWN(type##_SHARE), \
        [UNCACHED_COPY] = OWN(UNCACHED_COPY)
#define FLOATING(type) ALL(type), [MEAN] = OWN(type##_MEAN), [MANY_MEAN] = OWN(type##_MANY_MEAN)
#define ROUNDED_ONCE(type) [MANY_SUM] = OWN(type##_MANY_SUM), [MANY_PROD] = OWN(type##_MANY_PROD)
static const arb_kernel OWN(kernels)[ARB_TYPES][ARB_OPS] = {
    [F32] = {FLOATING(F32)},
    [F64] = {FLOATING(F64)},
    [F16] = {FLOATING(F16), ROUNDED_ONCE(F16)},
    [BF16] = {FLOATING(BF16), ROUNDED_ONCE(BF16)},
    [I32] = {ALL(I32)},
    [I64] = {ALL(I64)},
    [I8] = {ALL(I8)},
    [U8] = {ALL(U8)},
};

#undef OWN
#undef TARGET
#undef WIDTH
