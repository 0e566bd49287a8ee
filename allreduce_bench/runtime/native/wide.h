/* The kernels that keep partial results wide, as tape.h defines that: averages, and folds of many
 * 16-bit floats. kernels.h includes this once for each instruction set.
 *
 * A vector's worth of elements becomes a run of two vectors. For 16-bit floats these hold half of
 * the elements each. For floats and doubles, `one` holds the sums and `other` the scaled sums. */

#define Doubles OWN(Doubles)
#define Longs OWN(Longs)
#define DoubleRun OWN(DoubleRun)
typedef double Doubles __attribute__((vector_size(WIDTH)));
typedef uint64_t Longs __attribute__((vector_size(WIDTH)));
typedef struct {
    Doubles one, other;
} DoubleRun;

/* Wide values in memory. The vectors of a run alternate there, except for float16. */

#define ALTERNATING(type, R, Vector, Bits, T)                                                \
    /* Lane i of the result is lane index[i] of `a` and `b` laid end to end. */              \
    HELPER Vector OWN(picked_##type)(Vector a, Vector b, Bits index)                         \
    {                                                                                        \
        RETURN_SHUFFLED(Vector, WIDTH / sizeof(T), a, b, index);                             \
    }                                                                                        \
    HELPER Bits OWN(lanes_##type)(void)                                                      \
    {                                                                                        \
        static const T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};   \
        Bits lanes;                                                                          \
        memcpy(&lanes, numbers, WIDTH);                                                      \
        return lanes;                                                                        \
    }                                                                                        \
    HELPER R OWN(load_wide_##type)(const char *from)                                         \
    {                                                                                        \
        const Bits even = 2 * OWN(lanes_##type)();                                           \
        Vector a, b;                                                                         \
        memcpy(&a, from, WIDTH), memcpy(&b, from + WIDTH, WIDTH);                            \
        return (R){OWN(picked_##type)(a, b, even), OWN(picked_##type)(a, b, even + 1)};      \
    }                                                                                        \
    HELPER void OWN(store_wide_##type)(char *to, R run)                                      \
    {                                                                                        \
        const T count = WIDTH / sizeof(T);                                                   \
        const Bits lanes = OWN(lanes_##type)(), in_turns = lanes / 2 + lanes % 2 * count;    \
        const Vector a = OWN(picked_##type)(run.one, run.other, in_turns);                   \
        const Vector b = OWN(picked_##type)(run.one, run.other, in_turns + count / 2);       \
        memcpy(to, &a, WIDTH), memcpy(to + WIDTH, &b, WIDTH);                                \
    }
ALTERNATING(BF16, Run, Reals, Words, uint32_t)
ALTERNATING(F32, Run, Reals, Words, uint32_t)
ALTERNATING(F64, DoubleRun, Doubles, Longs, uint64_t)

HELPER Run OWN(load_wide_F16)(const char *from)
{
    Run run;
    memcpy(&run.one, from, WIDTH), memcpy(&run.other, from + WIDTH, WIDTH);
    return run;
}

HELPER void OWN(store_wide_F16)(char *to, Run run)
{
    memcpy(to, &run.one, WIDTH), memcpy(to + WIDTH, &run.other, WIDTH);
}

/* How each kernel takes in a source that is not wide, and gives out such a result.
 *
 * An average of 16-bit floats needs only the scaled sum, since a float has 16 more bits below the
 * least bfloat16, and ranks are at most 2^16. Products and sums are in separate functions here, so
 * no compiler fuses them. */

#define OF_16_BITS(type)                                                                    \
    HELPER Run OWN(take_##type)(const char *from, UNUSED const struct arb_term *term)       \
    {                                                                                       \
        return OWN(load_##type)(from);                                                      \
    }                                                                                       \
    HELPER void OWN(give_##type)(char *to, Run run, UNUSED const struct arb_recipe *recipe) \
    {                                                                                       \
        OWN(store_##type)(to, run);                                                         \
    }                                                                                       \
    HELPER Run OWN(take_scaled_##type)(const char *from, const struct arb_term *term)       \
    {                                                                                       \
        const Run run = OWN(load_##type)(from);                                             \
        const float factor = (float)term->factor[1];                                        \
        return (Run){run.one * factor, run.other * factor};                                 \
    }                                                                                       \
    HELPER void OWN(give_scaled_##type)(char *to, Run run, const struct arb_recipe *recipe) \
    {                                                                                       \
        const float by = (float)recipe->divisor[1];                                         \
        OWN(store_##type)(to, recipe->multiplies ? (Run){run.one * by, run.other * by}      \
                                                 : (Run){run.one / by, run.other / by});    \
    }
OF_16_BITS(F16)
OF_16_BITS(BF16)

HELPER int OWN(is_zero)(Longs bits)
{
#if WIDTH == 64
    return !_mm512_test_epi64_mask((__m512i)bits, (__m512i)bits);
#elif WIDTH == 32
    return _mm256_testz_si256((__m256i)bits, (__m256i)bits);
#else
    return !(bits[0] | bits[1]);
#endif
}

/* x - x is zero just where x is finite. Overflow is rare, so the scaled sums are behind a branch. */
#define OF_PAIRS(type, R, Vector, Bits, T)                                                  \
    HELPER R OWN(take_scaled_##type)(const char *from, const struct arb_term *term)         \
    {                                                                                       \
        Vector x;                                                                           \
        memcpy(&x, from, WIDTH);                                                            \
        return (R){x * (T)term->factor[0], x * (T)term->factor[1]};                         \
    }                                                                                       \
    HELPER Vector OWN(either_##type)(Bits is_first, Vector first, Vector second)            \
    {                                                                                       \
        return (Vector)((is_first & (Bits)first) | (~is_first & (Bits)second));             \
    }                                                                                       \
    HELPER void OWN(give_scaled_##type)(char *to, R run, const struct arb_recipe *recipe)   \
    {                                                                                       \
        const T by = (T)recipe->divisor[0], scaled_by = (T)recipe->divisor[1];              \
        const Vector zero = {0}, excess = run.one - run.one;                                \
        Vector mean = recipe->multiplies ? run.one * by : run.one / by;                     \
        if (__builtin_expect(!OWN(is_zero)((Longs)excess), 0)) {                            \
            const Vector other = recipe->multiplies ? run.other * scaled_by                 \
                                                    : run.other / scaled_by;                \
            mean = OWN(either_##type)((Bits)(excess == zero), mean, other);                 \
        }                                                                                   \
        memcpy(to, &mean, WIDTH);                                                           \
    }
OF_PAIRS(F32, Run, Reals, Words, float)
OF_PAIRS(F64, DoubleRun, Doubles, Longs, double)

/* An average's sum of two sources. The recipe is copied, so that the compiler sees that no store
 * changes it. */
#define MEAN_OF_TWO(type, R)                                                                \
    HELPER void OWN(type##_MEAN_run)(char *out, const char *a, const char *b,               \
                                     const struct arb_recipe *recipe)                       \
    {                                                                                       \
        const R x = OWN(take_scaled_##type)(a, &recipe->terms[0]);                          \
        const R y = OWN(take_scaled_##type)(b, &recipe->terms[1]);                          \
        OWN(give_scaled_##type)(out, (R){x.one + y.one, x.other + y.other}, recipe);        \
    }                                                                                       \
    KERNEL(type##_MEAN)                                                                     \
    {                                                                                       \
        const struct arb_term terms[2] = {recipe->terms[0], recipe->terms[1]};              \
        const struct arb_recipe own = {.terms = terms,                                      \
                                       .multiplies = recipe->multiplies,                    \
                                       .divisor = {recipe->divisor[0], recipe->divisor[1]}}; \
        ON_TWO(OWN(type##_MEAN_run), &own)                                                  \
    }

/* Any number of sources, in the recipe's order. RUNS runs of each source are reduced at a time, with
 * the top of the stack in registers. What is left at the end is padded with zeros. */
#define RUNS 2
#define EACH_RUN for (int r = 0; r < RUNS; r++)
#define MANY(type, name, R, op, take, give)                                                   \
    HELPER void OWN(type##_##name##_runs)(char *out, const char *const *sources, size_t at,   \
                                          size_t bytes, int64_t count,                        \
                                          const struct arb_recipe *recipe)                    \
    {                                                                                         \
        const int is_short = bytes < RUNS * WIDTH;                                            \
        char padded[2 * RUNS * WIDTH];                                                        \
        R stack[ARB_DEEPEST][RUNS], (*below)[RUNS] = stack, top[RUNS], next[RUNS];            \
        EACH_RUN top[r] = (R){{0}, {0}};                                                      \
        if (is_short)                                                                         \
            memset(padded, 0, sizeof padded);                                                 \
        for (int64_t i = 0; i < count; i++) {                                                 \
            const struct arb_term *term = &recipe->terms[i];                                  \
            const char *from = sources[i] + (at << term->is_wide);                            \
            if (is_short)                                                                     \
                from = memcpy(padded, from, bytes << term->is_wide);                          \
            if (term->is_wide)                                                                \
                EACH_RUN next[r] = OWN(load_wide_##type)(from + 2 * r * WIDTH);               \
            else                                                                              \
                EACH_RUN next[r] = OWN(take##_##type)(from + r * WIDTH, term);                \
            if (!term->joins) {                                                               \
                EACH_RUN (*below)[r] = top[r], top[r] = next[r];                              \
                below++;                                                                      \
                continue;                                                                     \
            }                                                                                 \
            EACH_RUN top[r] = (R){top[r].one op next[r].one, top[r].other op next[r].other};  \
            for (int joins = term->joins; joins > 1; joins--) {                               \
                const R *left = *--below;                                                     \
                EACH_RUN top[r] = (R){left[r].one op top[r].one, left[r].other op top[r].other}; \
            }                                                                                 \
        }                                                                                     \
        out += at << recipe->target_is_wide;                                                  \
        char *to = is_short ? padded : out;                                                   \
        if (recipe->target_is_wide)                                                           \
            EACH_RUN OWN(store_wide_##type)(to + 2 * r * WIDTH, top[r]);                      \
        else                                                                                  \
            EACH_RUN OWN(give##_##type)(to + r * WIDTH, top[r], recipe);                      \
        if (is_short)                                                                         \
            memcpy(out, padded, bytes << recipe->target_is_wide);                             \
    }                                                                                         \
    KERNEL(type##_##name)                                                                     \
    {                                                                                         \
        const struct arb_recipe own = *recipe;                                                \
        const size_t rest = bytes % (RUNS * WIDTH), end = bytes - rest;                       \
        (void)b;                                                                              \
        for (size_t at = 0; at < end; at += RUNS * WIDTH)                                     \
            OWN(type##_##name##_runs)(out, a, at, RUNS * WIDTH, number, &own);                \
        if (rest)                                                                             \
            OWN(type##_##name##_runs)(out, a, end, rest, number, &own);                       \
    }

#define AVERAGED(type, R) MEAN_OF_TWO(type, R) MANY(type, MANY_MEAN, R, +, take_scaled, give_scaled)
AVERAGED(F32, Run)
AVERAGED(F64, DoubleRun)
AVERAGED(F16, Run)
AVERAGED(BF16, Run)
MANY(F16, MANY_SUM, Run, +, take, give)
MANY(BF16, MANY_SUM, Run, +, take, give)
MANY(F16, MANY_PROD, Run, *, take, give)
MANY(BF16, MANY_PROD, Run, *, take, give)
