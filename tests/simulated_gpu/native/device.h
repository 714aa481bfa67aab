/* The simulated hardware, under the runtime, the driver, cuBLAS and NCCL.
 *
 * Device memory is host memory, and a stream is a thread with a queue. Three habits of real
 * devices are kept on purpose, because they are where programs go wrong:
 *
 *  - Work starts late. A stream holds it back for a moment unless somebody waits for it, so a
 *    program that forgets a wait reads stale data.
 *  - Each device's context has one lock. Queuing work and asking about an event need it, and
 *    loading a kernel holds it until the whole device is idle.
 *  - A stream's queue is finite. A host that runs too far ahead blocks inside its next launch.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Stream Stream;

/* A position in a stream, which is reached once all the work before it is done. */
typedef struct {
    Stream *stream; /* NULL for a mark that counts as reached */
    uint64_t position;
} Mark;

/* What the calling thread has asked of the devices. Tests and benchmarks read it. */
typedef struct {
    long launches; /* kernels, cuBLAS and NCCL calls, and copies and fills on the device */
    long uploads;  /* copies from the host */
    long waits;    /* calls that block the host until the device has done something */
} Counts;

Counts *simulated_counts(void);

/* Devices are numbered as CUDA_VISIBLE_DEVICES lists them. */
int device_count(void);
int device_physical_index(int device);
int device_current(void);
void device_select(int device); /* As in CUDA 12 and later, this creates the context. */
bool device_is_selected(void);  /* False on a thread that has not yet used CUDA. */
bool device_has_context(int device);

void device_await_lock(int device);
void device_synchronize(int device);
void device_synchronize_holding_lock(int device);

/* A fault is sticky: every later query of the device reports it. */
void device_set_fault(int device, int error);
int device_fault(int device);

Stream *stream_create(int device, bool blocking);
Stream *stream_from_handle(void *handle, int device); /* A null handle is the default stream. */
int stream_device(const Stream *stream);
void stream_enqueue(Stream *stream, void (*run)(void *), const void *data, size_t size);
void stream_wait(Stream *stream, Mark mark);
Mark stream_mark(Stream *stream);

bool mark_is_reached(Mark mark);
void mark_await(Mark mark);

enum { PAGEABLE_MEMORY = -2, PINNED_MEMORY = -1 };

/* An owner is a device's number or PINNED_MEMORY. New memory holds rubbish. */
void *memory_allocate(size_t size, int owner);
void memory_free(void *start);
int memory_owner(const void *start, size_t size);

/* Ends the process for something that real hardware would punish less clearly. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
