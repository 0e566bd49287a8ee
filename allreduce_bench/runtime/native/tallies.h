/* The count and the time of a queue's calls by their description, in a hash table that grows. */
#ifndef ARB_TALLIES_H
#define ARB_TALLIES_H

#include <stdlib.h>
#include <string.h>

#include "queue.h"

struct tallies {
    struct arb_tally *entries; /* one with no calls is free */
    size_t used, capacity;     /* the latter is 0 or a power of two */
    double first_stage;        /* the seconds of an all-to-all's first stage, to be added to its second */
};

/* One round of a multiplicative hash, in which every bit of the word reaches every bit. */
static inline uint64_t mixed(uint64_t hash, uint64_t word)
{
    const unsigned __int128 product = (unsigned __int128)(hash ^ word) * 0x9e3779b97f4a7c15u;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t hash_of(const struct arb_description *description)
{
    uint64_t words[sizeof *description / 8], hash = 0;
    memcpy(words, description, sizeof words);
    /* The words are hashed apart and then added, so that the processor does them side by side. */
    for (size_t i = 0; i < sizeof words / 8; i++)
        hash += mixed(mixed(0x2545f4914f6cdd1du * (i + 1), words[i]), i);
    return hash;
}

static struct arb_tally *entry_for(const struct tallies *tallies, const struct arb_description *wanted)
{
    for (size_t at = hash_of(wanted);; at++) {
        struct arb_tally *entry = &tallies->entries[at & (tallies->capacity - 1)];
        if (!entry->calls || !memcmp(&entry->description, wanted, sizeof *wanted))
            return entry;
    }
}

static int grow(struct tallies *tallies)
{
    struct tallies larger = {.used = tallies->used, .capacity = tallies->capacity ? 2 * tallies->capacity : 64};
    if (!(larger.entries = calloc(larger.capacity, sizeof *larger.entries)))
        return 0;
    for (size_t i = 0; i < tallies->capacity; i++)
        if (tallies->entries[i].calls)
            *entry_for(&larger, &tallies->entries[i].description) = tallies->entries[i];
    free(tallies->entries);
    *tallies = larger;
    return 1;
}

/* Returns the element count under which an all-to-all is tallied, given its second stage. An uneven
 * all-to-all may have a new length at every call, and a tally for each length would grow without limit. So
 * uneven calls get a negative count, which is the same for all lengths between two powers of two. */
static int64_t count_to_tally(const struct arb_call *call)
{
    if (call->agreed_count >= 0)
        return call->agreed_count;
    return -1 - (call->sent_bytes ? 64 - __builtin_clzll(call->sent_bytes) : 0);
}

static void count_call(struct tallies *tallies, const struct arb_call *call, double seconds)
{
    if (call->stage == ARB_FIRST_STAGE) {
        tallies->first_stage = seconds;
        return;
    }
    seconds += tallies->first_stage;
    tallies->first_stage = 0;
    if (2 * tallies->used >= tallies->capacity && !grow(tallies))
        return;
    struct arb_description description = call->description;
    if (call->stage == ARB_SECOND_STAGE)
        description.count = count_to_tally(call);
    struct arb_tally *entry = entry_for(tallies, &description);
    if (!entry->calls++)
        tallies->used++;
    entry->description = description;
    entry->seconds += seconds;
    entry->sent_bytes += call->sent_bytes;
    entry->plan_number = call->plan_number;
}

#endif
