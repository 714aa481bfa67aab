/* Collectives over one shared segment, with no knowledge of Python.
 *
 * All ranks move in steps. In a step each one fills its slot, posts the step's number with the
 * signature of its call, and waits for every other post. So no rank is ever more than one step
 * ahead, which makes two alternating slots enough, and all ranks see a disagreement together.
 */
#pragma once

#include <stdalign.h>

#include "platform.h"
#include "reduce.h"

enum { INLINE_BYTES = 48, NOTE_BYTES = 2048 };

typedef struct {
    alignas(APART) _Atomic uint32_t step;
    uint64_t signature;
    /* A tiny array travels in the cache line that announces it. */
    alignas(16) char data[INLINE_BYTES];
} Post;

typedef struct {
    Post posts[2];
    alignas(APART) _Atomic uint32_t sleepers;
    _Atomic uint32_t closed;
} Mailbox;

typedef enum { DONE, DISAGREED, ABANDONED } Result;

typedef struct Channel Channel;
struct Channel {
    Mailbox *mailboxes;
    char *slots;
    size_t slot_bytes;
    int rank, size;
    uint32_t step;
    bool unsettled;      /* this step was posted without waiting for the others */
    bool crowded;        /* there are more ranks than cores, so spinning only delays them */
    const void **inputs; /* room for one pointer per rank */
    void (*on_slow)(Channel *); /* before anything that may take more than microseconds */
    bool (*on_tick)(Channel *); /* now and then while asleep; false abandons the call */
};

size_t segment_bytes(int size);
void channel_attach(Channel *channel, void *segment, int rank, int size);

/* The signature is any hash of the call, except 0. */
Result channel_barrier(Channel *channel, uint64_t signature);
Result channel_broadcast(Channel *channel, uint64_t signature, char *data, size_t bytes, int root);
Result channel_all_reduce(Channel *channel, uint64_t signature, char *data, size_t count,
                          size_t itemsize, Reducer *reduce);

/* Takes a step that carries a short text instead of a call. */
Result channel_post_note(Channel *channel, const char *text, bool wait);
/* The text that a rank posted in this step; NULL if it made a call. */
const char *channel_note(const Channel *channel, int rank);

bool channel_has_posted(const Channel *channel, int rank);
