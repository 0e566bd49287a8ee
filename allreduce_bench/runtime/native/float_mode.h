/* The processor's register of floating-point modes, and its bits that flush subnormals to zero. */
#ifndef ARB_FLOAT_MODE_H
#define ARB_FLOAT_MODE_H

#include <stdint.h>

#ifdef __aarch64__
typedef uint64_t float_mode;
#define FLUSHING ((float_mode)1 << 24)
#else
typedef uint32_t float_mode;
#define FLUSHING ((float_mode)0x8040) /* of results and of operands, on x86 */
#endif

static inline float_mode get_float_mode(void)
{
    float_mode mode = 0;
#if defined(__x86_64__)
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
#endif
    return mode;
}

static inline void set_float_mode(float_mode mode)
{
#if defined(__x86_64__)
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#else
    (void)mode;
#endif
}

#endif
