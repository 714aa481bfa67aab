/* Time a float32 all-reduce between two bare processes, as a floor for the `shm` backend.
 *
 * Usage: bare_all_reduce SIZES
 *
 * It does the same staged work. Each process copies half of its private array into shared memory,
 * the other adds its own values to those, and the first copies the sums back. But it has no Python,
 * checks no arguments, never sleeps, and is compiled for this processor. It tries several sizes of
 * piece and two ways to copy, and the fastest counts. The file `result` gets the microseconds for
 * each of SIZES, which are in bytes, are separated by commas, and must be powers of two.
 */
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SHORTEST_PIECE = 4 << 10, LONGEST_PIECE = 64 << 10 }; /* in floats */

/* Each of the two processes has one of these in shared memory. */
typedef struct {
    alignas(128) _Atomic unsigned long step;
    double elapsed; /* Both processes must choose alike, so they go by the first one's clock. */
    alignas(128) float pieces[2][LONGEST_PIECE];
} Side;

static Side *mine, *theirs;
static int rank;

static void barrier(void) {
    unsigned long step = ++mine->step;
    while (theirs->step < step) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
}

static void add(float *restrict own, float *restrict staged, size_t count) {
    for (size_t i = 0; i < count; i++)
        own[i] = staged[i] = own[i] + staged[i];
}

static void swap(float *restrict sums, float *restrict staged, const float *restrict next,
                 size_t count) {
    for (size_t i = 0; i < count; i++) {
        sums[i] = staged[i];
        staged[i] = next[i];
    }
}

/* In step k, a process adds to the other's piece k, takes back its k - 1, and stages its k + 1. */
static void all_reduce(float *x, size_t count, size_t piece, bool in_one_loop) {
    float *kept = x + rank * count / 2, *given = x + !rank * count / 2;
    size_t pieces = count / 2 / piece, bytes = piece * sizeof(float);
    memcpy(mine->pieces[0], given, bytes);
    for (size_t k = 0; k <= pieces; k++) {
        barrier();
        if (k < pieces)
            add(kept + k * piece, theirs->pieces[k % 2], piece);
        float *staged = mine->pieces[(k + 1) % 2];
        if (in_one_loop && k > 0 && k + 1 < pieces) {
            swap(given + (k - 1) * piece, staged, given + (k + 1) * piece, piece);
            continue;
        }
        if (k > 0)
            memcpy(given + (k - 1) * piece, staged, bytes);
        if (k + 1 < pieces)
            memcpy(staged, given + (k + 1) * piece, bytes);
    }
}

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* Return the median of three samples of the microseconds for a call, as collectives.py does. */
static double time_calls(float *x, size_t count, size_t piece, bool in_one_loop) {
    size_t calls = 1 + (8 << 20) / count;
    double samples[3];
    for (int i = 0; i < 3; i++) {
        barrier();
        double began = now_us();
        for (size_t call = 0; call < calls; call++)
            all_reduce(x, count, piece, in_one_loop);
        barrier();
        mine->elapsed = now_us() - began;
        barrier();
        samples[i] = (rank ? theirs : mine)->elapsed / calls;
    }
    return fmax(fmin(samples[0], samples[1]), fmin(fmax(samples[0], samples[1]), samples[2]));
}

static void fail(const char *problem) {
    fprintf(stderr, "bare_all_reduce: %s\n", problem);
    if (rank)
        kill(getppid(), SIGKILL); /* It would spin for ever. */
    exit(1);
}

static double best_time(size_t bytes) {
    size_t count = bytes / sizeof(float);
    float *x = aligned_alloc(4096, bytes);
    if (!x || count / 2 < SHORTEST_PIECE || (bytes & (bytes - 1)))
        fail("each size must be a power of two, from 32 KiB to what fits in memory");
    if (bytes >= 4 << 20) /* NumPy does this too. */
        madvise(x, bytes, MADV_HUGEPAGE);
    double best = INFINITY;
    size_t best_piece = 0;
    bool best_way = false;
    for (size_t piece = SHORTEST_PIECE; piece <= LONGEST_PIECE && piece <= count / 2; piece *= 4) {
        for (size_t i = 0; i < count; i++)
            x[i] = (int)(i % 1021) + rank;
        all_reduce(x, count, piece, true);
        for (size_t i = 0; i < count; i++)
            if (x[i] != 2 * (int)(i % 1021) + 1)
                fail("a sum is wrong");
        memset(x, 0, bytes);
        for (int in_one_loop = 0; in_one_loop < 2; in_one_loop++) {
            double time = time_calls(x, count, piece, in_one_loop);
            if (time < best) {
                best = time;
                best_piece = piece;
                best_way = in_one_loop;
            }
        }
    }
    /* The least of several noisy times is too low, so the winner is timed again. */
    best = time_calls(x, count, best_piece, best_way);
    free(x);
    return best;
}

int main(int argc, char **argv) {
    Side *sides =
        mmap(NULL, 2 * sizeof(Side), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    FILE *result = fopen("result", "w");
    if (argc != 2 || sides == MAP_FAILED || !result)
        fail("give the sizes as one argument, in a folder that can be written");
    pid_t child = fork();
    if (child < 0)
        fail("cannot fork");
    rank = child == 0;
    if (rank)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    mine = sides + rank;
    theirs = sides + !rank;

    char separator = '[';
    for (char *size = strtok(argv[1], ","); size; size = strtok(NULL, ","), separator = ',') {
        double time = best_time(strtoul(size, NULL, 10));
        if (!rank)
            fprintf(result, "%c%f", separator, time);
    }
    if (!rank) {
        fputs("]", result);
        wait(NULL);
    }
}
