/* Copies a long stretch of bytes straight from one process into another, where Linux permits that.
 * Nothing here knows about Python, or changes who may trace whom.
 *
 * The sender makes an *offer*. The receiver reads the second half of it, and meanwhile the sender
 * writes the first, so each byte is copied once and both cores work. Either side may give up, for
 * any reason. The offer then counts as never made, and its bytes must go another way. When either
 * function returns, the other process has lost its access to the receiver's buffer, and what it
 * may still read from the sender's is thrown away.
 */
#pragma once

#include <stdalign.h>
#include <sys/uio.h>

#include "platform.h"

/* Each rank has one in shared memory. It makes one offer at a time, and takes one at a time. */
typedef struct {
    alignas(APART) _Atomic uint32_t state; /* that of its latest offer */
    _Atomic pid_t offering_thread;         /* This is 0 while no offer is being made. */
    alignas(APART) _Atomic bool is_taking;
    struct iovec first_half; /* where the sender is to write */
    /* Whoever finds `mark` at `mark_address` in the process `pid` has reached the right one. */
    alignas(APART) _Atomic pid_t pid;
    uint64_t mark;
    const uint64_t *mark_address;
} Copier;

typedef struct {
    char *source;
    size_t length;
    uint32_t number;
} Offer;

/* Tell the other ranks how to reach this process. `*mark` must last as long as the copier. */
void copier_open(Copier *mine, uint64_t *mark);

/* Try whether this process may copy to and from the one that has opened the copier. */
bool copier_can_reach(const Copier *theirs);

/* Give an offer its number, unless another thread is making one. Then pass it to the receiver, and
 * call offer_serve. That returns whether all of the bytes have arrived. */
bool offer_begin(Copier *mine, Offer *offer);
bool offer_serve(Copier *mine, const Copier *theirs, const Offer *offer);

/* Fill the target from an offer, and return whether that worked. A NULL target declines it. */
bool offer_take(Copier *mine, Copier *theirs, const Offer *offer, char *target);
