/* The Ring type, which carries the bytes of messages. _native.pyi describes its methods. */
#pragma once

#include "port.h"

extern PyTypeObject RingType;

size_t ring_bytes(size_t capacity);
