/* The core's clock, which is also that of Python's time.monotonic. */
#ifndef ARB_CLOCK_H
#define ARB_CLOCK_H

#include <time.h>

static inline double now(void)
{
    struct timespec t;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &t); /* its CLOCK_MONOTONIC ticks in microseconds */
#else
    clock_gettime(CLOCK_MONOTONIC, &t);
#endif
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

#endif
