/* The benchmark's timing loop. It makes its calls through the queue, as users' programs do. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include <string.h>

#include "clock.h"
#include "core.h"
#include "queue.h"

static inline int without_pauses(struct arb_job *job, int status)
{
    while (status == ARB_PAUSED)
        status = arb_resume_job(job);
    return status;
}

static inline int run_through_queue(struct arb_call *call, void *input, void *output)
{
    int status = arb_run(call, input, output);
    if (status != ARB_NEEDS_PYTHON)
        return status;
    status = without_pauses(call->job, call->job_status);
    arb_finish(call, status ? ARB_FAILED : ARB_OK);
    return status;
}

/* Each sample restores the input from `source` and passes `barrier`, where given, and then times
 * `calls` calls of `job`. Neither job may have hooks. `call` is the job's entry for the queue. It is
 * null for a library's own collective, which no program runs through our queue. */
int arb_time(struct arb_job *job, struct arb_call *call, void *output, struct arb_job *barrier,
             const void *source, size_t bytes, size_t samples, size_t calls, double *seconds)
{
    void *const input = job->input;
    for (size_t sample = 0; sample < samples; sample++) {
        int64_t token = 0;
        if (source)
            memcpy(input, source, bytes);
        int status = barrier ? without_pauses(barrier, arb_start_job(barrier, &token)) : ARB_OK;
        const double began = now();
        for (size_t i = 0; i < calls && !status; i++)
            status = call ? run_through_queue(call, input, output)
                          : without_pauses(job, arb_start_job(job, output));
        if (status)
            return status;
        seconds[sample] = (now() - began) / (double)calls;
        job->began = began;
    }
    return ARB_OK;
}
