/* Whether a peer on this host has left. */
#ifndef ARB_PEERS_H
#define ARB_PEERS_H

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "core.h"

/* Whether a process is ending or has ended. machine.has_ended decides the same in Python. */
static int has_ended(int pid)
{
#ifdef __linux__
    enum { IS_EXITING = 4 }; /* the kernel's PF_EXITING, which stays set in a zombie */
    char path[32], line[512];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (file) {
        const char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
        fclose(file);
        unsigned flags;
        if (name_end && sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1)
            return (flags & IS_EXITING) != 0;
    }
#endif
    return kill(pid, 0) && errno == ESRCH;
}

/* Whether `peer` has closed its group, or its process has ended. */
static int has_left(const struct arb_control *control, int peer)
{
    if (!control->pids || peer < 0 || !control->pids[peer])
        return 0;
    struct arb_board *board = control->board;
    for (int seat = 0; board && seat < control->seats; seat++)
        if (board->seats[seat].peer == peer && board->seats[seat].core == ARB_LEFT)
            return 1;
    return has_ended(control->pids[peer]);
}

#endif
