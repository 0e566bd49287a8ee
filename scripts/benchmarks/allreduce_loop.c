/* A plain loop over MPI_Allreduce, to hold arb's `vendor` figure against: in place, on zeros,
 * in batches of about 2 ms. Prints bytes and the median of the slower rank's µs per call. */
#define _DEFAULT_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef SAMPLES
#define SAMPLES 41
#endif

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double batch(float *data, int count, int calls)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (int i = 0; i < calls; i++)
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds / calls;
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 1; i < argc; i++) {
        size_t bytes = strtoul(argv[i], NULL, 10), padded = (bytes + 4095) / 4096 * 4096;
        float *data = aligned_alloc(4096, padded);
#ifdef MADV_HUGEPAGE
        if (bytes >= 4 << 20) /* as numpy does for arb's buffers */
            madvise(data, padded, MADV_HUGEPAGE);
#endif
        memset(data, 0, bytes);
        int count = (int)(bytes / sizeof *data), calls = 2;
        for (int round = 0; round < 3; round++)
            calls = 2 + (int)(2e-3 / batch(data, count, calls));
        double times[SAMPLES];
        for (int sample = 0; sample < SAMPLES; sample++)
            times[sample] = batch(data, count, calls);
        qsort(times, SAMPLES, sizeof *times, ascending);
        if (rank == 0)
            printf("%zu %f\n", bytes, times[SAMPLES / 2] * 1e6);
        free(data);
    }
    return MPI_Finalize();
}
