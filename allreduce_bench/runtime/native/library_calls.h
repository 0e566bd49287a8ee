/* The instructions that call MPI's own collectives, which the benchmark times as `vendor`. */
#ifndef ARB_LIBRARY_CALLS_H
#define ARB_LIBRARY_CALLS_H

#include "core.h"

/* The signatures that the wire's `collective` may have. */
typedef int (*mpi_allreduce)(void *, void *, int, arb_handle, arb_handle, arb_handle);
typedef int (*mpi_allgather)(void *, int, arb_handle, void *, int, arb_handle, arb_handle);
typedef int (*mpi_alltoallv)(void *, const int *, const int *, arb_handle, void *, const int *, const int *,
                             arb_handle, arb_handle);
typedef int (*mpi_bcast)(void *, int, arb_handle, int, arb_handle);
typedef int (*mpi_reduce)(void *, void *, int, arb_handle, arb_handle, int, arb_handle);
typedef int (*mpi_sendrecv)(void *, int, arb_handle, int, int, void *, int, arb_handle, int, int, arb_handle,
                            void *);

/* Makes the MPI call that `in` describes, and returns MPI's status. */
static inline int call_library(const struct arb_wire *wire, const struct arb_instruction *in, void *source,
                               void *target)
{
    const arb_handle type = wire->type, comm = wire->comm;
    const int count = in->count, *numbers = in->cell[0];
    int64_t ignored[16]; /* larger than any library's MPI_Status */
    switch (in->kind) {
    case CALL_ALLREDUCE: /* or MPI_Reduce_scatter_block */
        return ((mpi_allreduce)wire->collective)(source, target, count, type, wire->op, comm);
    case CALL_ALLGATHER: /* or MPI_Alltoall */
        return ((mpi_allgather)wire->collective)(source, count, type, target, count, type, comm);
    case CALL_ALLTOALLV: /* `numbers` has MPI's sendcounts, sdispls, recvcounts and rdispls, `count` of each */
        return ((mpi_alltoallv)wire->collective)(source, numbers, numbers + count, type, target,
                                                 numbers + 2 * count, numbers + 3 * count, type, comm);
    case CALL_BCAST: /* `peer` is the root */
        return ((mpi_bcast)wire->collective)(target, count, type, in->peer, comm);
    case CALL_REDUCE: /* `peer` is the root */
        return ((mpi_reduce)wire->collective)(source, target, count, type, wire->op, in->peer, comm);
    default: /* CALL_SENDRECV: `numbers` has the rank to send to, and the rank to receive from */
        return ((mpi_sendrecv)wire->collective)(source, count, type, numbers[0], in->tag, target, count, type,
                                                numbers[1], in->tag, comm, ignored);
    }
}

#endif
