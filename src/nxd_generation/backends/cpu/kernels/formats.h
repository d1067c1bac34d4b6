// How a weight is stored. `widen` turns one row of a panel, which is PANEL columns, into two float32 vectors.
#pragma once

#include "simd.h"

struct Float32 {
    typedef float Stored;
    static constexpr bool INTERLEAVED = false;
    INLINE void widen(const Stored* row, Vec& a, Vec& b) { a = load(row), b = load(row + LANES); }
};

struct Float16 {
    typedef uint16_t Stored;
    static constexpr bool INTERLEAVED = false;
    INLINE void widen(const Stored* row, Vec& a, Vec& b) { a = widen_float16(row), b = widen_float16(row + LANES); }
};

// A bfloat16 is the top half of a float32, so a shift and a mask give the even and the odd columns.
struct BFloat16 {
    typedef uint16_t Stored;
    static constexpr bool INTERLEAVED = true;
    INLINE void widen(const Stored* row, Vec& a, Vec& b) {
        Bits pairs = (Bits)load(row);
        a = (Vec)(pairs << 16), b = (Vec)(pairs & 0xffff0000u);
    }
};

struct Int8 {
    typedef int8_t Stored;
    static constexpr bool INTERLEAVED = false;
    INLINE void widen(const Stored* row, Vec& a, Vec& b) { a = widen_int8(row), b = widen_int8(row + LANES); }
};
