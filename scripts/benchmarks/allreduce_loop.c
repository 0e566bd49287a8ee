/* A plain loop over MPI_Allreduce, to hold arb's `vendor` figure against: in place, on zeros,
 * in batches of about 2 ms. Prints bytes and the median of the slower rank's µs per call; then the
 * same for MPI_Sendrecv round a ring, which no tuning touches and which shows the machine's pace. */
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

static int rank, ranks;

static double batch(float *data, int count, int calls, int ring)
{
    const int half = count / 2, ahead = (rank + 1) % ranks, behind = (rank + ranks - 1) % ranks;
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (int i = 0; i < calls; i++)
        if (ring)
            MPI_Sendrecv(data + i % 2 * half, half, MPI_FLOAT, ahead, 0, data + (i + 1) % 2 * half,
                         half, MPI_FLOAT, behind, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds / calls;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 1; i < argc; i++) {
        size_t bytes = strtoul(argv[i], NULL, 10), padded = (bytes + 4095) / 4096 * 4096;
        float *data = aligned_alloc(4096, padded);
#ifdef MADV_HUGEPAGE
        if (bytes >= 4 << 20) /* as numpy does for arb's buffers */
            madvise(data, padded, MADV_HUGEPAGE);
#endif
        memset(data, 0, bytes);
        int count = (int)(bytes / sizeof *data), calls[2] = {2, 2};
        double times[2][SAMPLES];
        for (int round = 0; round < 6; round++)
            calls[round % 2] = 2 + (int)(2e-3 / batch(data, count, calls[round % 2], round % 2));
        for (int turn = 0; turn < 2 * SAMPLES; turn++)
            times[turn % 2][turn / 2] = batch(data, count, calls[turn % 2], turn % 2);
        for (int ring = 0; ring < 2; ring++)
            qsort(times[ring], SAMPLES, sizeof(double), ascending);
        if (rank == 0)
            printf("%zu %f %f\n", bytes, times[0][SAMPLES / 2] * 1e6, times[1][SAMPLES / 2] * 1e6);
        free(data);
    }
    return MPI_Finalize();
}
