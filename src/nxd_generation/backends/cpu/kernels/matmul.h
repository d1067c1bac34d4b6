// The product of a few float32 rows with panels of a matrix. Linear layers and attention both use it.
//
// A panel is PANEL columns stored row after row. Each output is one running float32 sum in a fixed order,
// so a row's result does not depend on how many rows are computed with it.
#pragma once

#include "simd.h"

constexpr int PANEL = 2 * LANES;
constexpr int MAX_ROWS = REGISTERS == 32 ? 12 : 6;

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

template <class Format>
struct Product {
    const float* x;
    Int x_row, x_step;  // strides between rows, and along the sum
    const typename Format::Stored* w;
    Int w_panel, w_step;  // strides between panels, and along the sum
    float* out;
    Int out_row, columns, depth;
    Int ahead, ahead_step;  // what to prefetch, in bytes: from a panel's start, and further with each step of the sum
    const float* scale = nullptr;  // (columns,)
};

// Stores one row of a panel, of which only `count` columns may exist.
static __attribute__((noinline)) void finish_slowly(Vec a, Vec b, float* out, const float* scale, Int count) {
    float row[PANEL];
    store(row, a), store(row + LANES, b);
    for (Int i = 0; i < count; i++) out[i] = scale ? row[i] * scale[i] : row[i];
}

INLINE void finish(Vec a, Vec b, float* out, const float* scale, Int count) {
    if (count < PANEL) return finish_slowly(a, b, out, scale, count);
    if (scale) a *= load(scale), b *= load(scale + LANES);
    store(out, a), store(out + LANES, b);
}

// The panels first_panel, first_panel + gap, ...
template <class Format, int ROWS, int PANELS>
static void multiply_tile(const Product<Format>& p, Int first_panel, Int gap) {
    Vec sums[ROWS][PANELS][2] = {};
    const float* x = p.x;
    const typename Format::Stored* w = p.w + first_panel * p.w_panel;
    const char* ahead = reinterpret_cast<const char*>(w) + p.ahead;
    const Int stride = gap * p.w_panel, x_row = p.x_row, x_step = p.x_step, w_step = p.w_step, ahead_step = p.ahead_step;
    auto step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int panel = 0; panel < PANELS; panel++) {
            Vec a, b;
            Format::widen(w + panel * stride, a, b);
#pragma GCC unroll 12
            for (int r = 0; r < ROWS; r++) {
                Vec factor = splat(x[r * x_row]);
                sums[r][panel][0] += factor * a;
                sums[r][panel][1] += factor * b;
            }
        }
        x += x_step, w += w_step;
    };
    // One prefetch for each cache line, unless the tile fills the registers: unrolled, it would keep a sum in memory.
    constexpr bool IS_FULL = 2 * ROWS * PANELS + 4 >= REGISTERS;
    constexpr int ROW_BYTES = PANEL * sizeof *w, STEPS = ROW_BYTES < 64 && !IS_FULL ? 64 / ROW_BYTES : 1;
    Int left = p.depth;
    for (; left >= STEPS; left -= STEPS, ahead += STEPS * ahead_step) {
#pragma GCC unroll 4
        for (int panel = 0; panel < PANELS; panel++) {
            __builtin_prefetch(ahead + panel * stride * sizeof *w, 0, 2);
            if (ROW_BYTES > 64) __builtin_prefetch(ahead + panel * stride * sizeof *w + ahead_step / 2, 0, 2);
        }
#pragma GCC unroll 8
        for (int i = 0; i < STEPS; i++) step();
    }
    for (; left; left--) step();

#pragma GCC unroll 12
    for (int r = 0; r < ROWS; r++) {
#pragma GCC unroll 4
        for (int panel = 0; panel < PANELS; panel++) {
            Vec a = sums[r][panel][0], b = sums[r][panel][1];
            if (Format::INTERLEAVED) interleave(a, b);
            const Int column = (first_panel + panel * gap) * PANEL;
            finish(a, b, p.out + r * p.out_row + column, p.scale ? p.scale + column : nullptr, p.columns - column);
        }
    }
}

// Multiplies `rows` rows, at most MAX_ROWS, with the panels [first, last).
template <class Format, int ROWS = MAX_ROWS>
static void multiply(const Product<Format>& p, Int rows, Int first, Int last) {
    if constexpr (ROWS > 1) {
        if (rows < ROWS) return multiply<Format, ROWS - 1>(p, rows, first, last);
    }
    // Few rows take several panels at once, or each multiply-add would wait for the one before it. Each of those
    // works through its own part of the range, so that it reads one unbroken stream.
    constexpr int PANELS = 4 * ROWS <= MAX_ROWS ? 4 : 2 * ROWS < MAX_ROWS ? 2 : 1;
    const Int gap = (last - first) / PANELS;
    for (Int i = 0; i < gap; i++) multiply_tile<Format, ROWS, PANELS>(p, first + i, gap);
    first += gap * PANELS;
    if constexpr (PANELS == 4) {
        if (first + 2 <= last) multiply_tile<Format, ROWS, 2>(p, first, 1), first += 2;
    }
    if (first < last) multiply_tile<Format, ROWS, 1>(p, first, 1);
}
