/* A plain loop over MPI's collectives, against which arb's `vendor` figures are checked. The calls run on
 * zeros, in batches of about 2 ms. They work in place, except for the all-to-all and the sendrecv. The root
 * is rank 0.
 *
 * The arguments are a collective's name, then its sizes in bytes, and so on. Each size prints a line: the
 * name, the size, and the median of the slowest rank's µs per call. An allreduce's line ends with the
 * "pace", which is the same median for MPI_Sendrecv round a ring. No tuning affects that call, so it shows
 * how fast the machine was just then. The other lines end with 0. */
#define _DEFAULT_SOURCE
#include <ctype.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef SAMPLES
#define SAMPLES 41
#endif

enum call { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL, BROADCAST, REDUCE, SENDRECV, BARRIER, PACE };
static const char *const names[PACE] = {"allreduce", "reduce_scatter", "allgather", "alltoall",
                                        "broadcast", "reduce",         "sendrecv",  "barrier"};

enum { PAGE = 4096 };
static int rank, ranks;

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static enum call named(const char *name)
{
    enum call call = ALLREDUCE;
    while (call < PACE && strcmp(name, names[call]))
        call++;
    if (call == PACE) {
        fprintf(stderr, "no collective is called %s\n", name);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    return call;
}

/* Returns zeros on pages like those of arb's buffers. malloc could return small pages that it used before. */
static float *zeros(size_t bytes)
{
    float *data = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
        perror("mmap");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
#ifdef MADV_HUGEPAGE
    if (bytes >= 4 << 20)
        madvise(data, bytes + PAGE, MADV_HUGEPAGE);
#endif
    return memset(data, 0, bytes);
}

/* Returns the slowest rank's seconds per call. Only the calls that cannot be in place use `output`. */
static double batch(enum call call, float *data, float *output, int count, int calls)
{
    const int half = count / 2, block = count / ranks;
    const int ahead = (rank + 1) % ranks, behind = (rank + ranks - 1) % ranks;
    const MPI_Comm world = MPI_COMM_WORLD;
    MPI_Barrier(world);
    double seconds = -MPI_Wtime();
    for (int i = 0; i < calls; i++)
        switch (call) {
        case ALLREDUCE:
            MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, world);
            break;
        case REDUCE_SCATTER:
            MPI_Reduce_scatter_block(MPI_IN_PLACE, data, block, MPI_FLOAT, MPI_SUM, world);
            break;
        case ALLGATHER:
            MPI_Allgather(MPI_IN_PLACE, block, MPI_FLOAT, data, block, MPI_FLOAT, world);
            break;
        case ALLTOALL:
            MPI_Alltoall(data, block, MPI_FLOAT, output, block, MPI_FLOAT, world);
            break;
        case BROADCAST:
            MPI_Bcast(data, count, MPI_FLOAT, 0, world);
            break;
        case REDUCE:
            MPI_Reduce(rank ? data : MPI_IN_PLACE, rank ? NULL : data, count, MPI_FLOAT, MPI_SUM, 0, world);
            break;
        case SENDRECV:
            MPI_Sendrecv(data, count, MPI_FLOAT, ahead, 0, output, count, MPI_FLOAT, behind, 0, world,
                         MPI_STATUS_IGNORE);
            break;
        case BARRIER:
            MPI_Barrier(world);
            break;
        case PACE:
            MPI_Sendrecv(data + i % 2 * half, half, MPI_FLOAT, ahead, 0, data + (i + 1) % 2 * half, half,
                         MPI_FLOAT, behind, 0, world, MPI_STATUS_IGNORE);
        }
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, world);
    return seconds / calls;
}

/* Times `call` on `bytes`, and prints its line. An allreduce takes turns with the pace's MPI_Sendrecv, so
 * that both run under the same conditions. The pace is not measured beside another collective: it writes a
 * buffer that a broadcast's root only reads, which would slow the broadcast. */
static void measure(enum call call, size_t bytes)
{
    const enum call both[2] = {call, PACE};
    const int count = (int)(bytes / sizeof(float)), measured = call == ALLREDUCE ? 2 : 1;
    const size_t output_bytes = call == ALLTOALL || call == SENDRECV ? bytes : 0;
    float *data = zeros(bytes), *output = zeros(output_bytes);
    int calls[2] = {2, 2};
    double times[2][SAMPLES] = {{0}};
    for (int round = 0; round < 3; round++)
        for (int which = 0; which < measured; which++)
            calls[which] = 2 + (int)(2e-3 / batch(both[which], data, output, count, calls[which]));
    for (int sample = 0; sample < SAMPLES; sample++)
        for (int which = 0; which < measured; which++)
            times[which][sample] = batch(both[which], data, output, count, calls[which]);
    for (int which = 0; which < measured; which++)
        qsort(times[which], SAMPLES, sizeof(double), ascending);
    if (rank == 0)
        printf("%s %zu %f %f\n", names[call], bytes, times[0][SAMPLES / 2] * 1e6, times[1][SAMPLES / 2] * 1e6);
    munmap(data, bytes + PAGE);
    munmap(output, output_bytes + PAGE);
}

/* Takes one turn on the buffers of a rank that arb has started: see in_turns.py. Stores each sample's
 * seconds per call, and returns this rank's number. */
int take_turn(const char *name, float *data, float *output, int count, int calls, int samples, double *seconds)
{
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int sample = 0; sample < samples; sample++)
        seconds[sample] = batch(named(name), data, output, count, calls);
    return rank;
}

int main(int argc, char **argv)
{
    /* As in arb's workers, so that glibc keeps the library's large temporary buffers for reuse. */
    void *volatile block = malloc(31 << 20);
    free(block);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    enum call call = ALLREDUCE;
    for (int i = 1; i < argc; i++)
        if (isdigit((unsigned char)*argv[i]))
            measure(call, strtoul(argv[i], NULL, 10));
        else
            call = named(argv[i]);
    return MPI_Finalize();
}
