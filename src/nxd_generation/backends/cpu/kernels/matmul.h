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

template <class Format>
struct Product {
    const float* x;
    Int x_row, x_step;  // strides between rows, and along the sum
    const typename Format::Stored* w;
    Int w_panel, w_step;  // strides between panels, and along the sum
    float* out;
    Int out_row, columns, depth;
    Int lookahead;  // how many elements of w to prefetch ahead
};

template <class Format, int ROWS, int PANELS>
static void multiply_tile(const Product<Format>& p, Int first_panel) {
    Vec sums[ROWS][PANELS][2] = {};
    const float* x = p.x;
    const typename Format::Stored* w = p.w + first_panel * p.w_panel;
    for (Int k = 0; k < p.depth; k++, x += p.x_step, w += p.w_step) {
#pragma GCC unroll 4
        for (int panel = 0; panel < PANELS; panel++) {
            const typename Format::Stored* row = w + panel * p.w_panel;
            __builtin_prefetch(row + p.lookahead, 0, 2);
            if (PANEL * sizeof *row > 64) __builtin_prefetch(row + p.lookahead + PANEL / 2, 0, 2);
            Vec a, b;
            Format::widen(row, a, b);
#pragma GCC unroll 12
            for (int r = 0; r < ROWS; r++) {
                Vec factor = splat(x[r * p.x_row]);
                sums[r][panel][0] += factor * a;
                sums[r][panel][1] += factor * b;
            }
        }
    }
    float results[ROWS][PANELS][PANEL];
#pragma GCC unroll 12
    for (int r = 0; r < ROWS; r++) {
#pragma GCC unroll 4
        for (int panel = 0; panel < PANELS; panel++) {
            store(results[r][panel], sums[r][panel][0]);
            store(results[r][panel] + LANES, sums[r][panel][1]);
        }
    }
    for (int r = 0; r < ROWS; r++) {
        for (int panel = 0; panel < PANELS; panel++) {
            const float* result = results[r][panel];
            float ordered[PANEL];
            if (Format::INTERLEAVED) {
                for (int i = 0; i < LANES; i++) ordered[2 * i] = result[i], ordered[2 * i + 1] = result[LANES + i];
                result = ordered;
            }
            Int column = (first_panel + panel) * PANEL;
            float* out = p.out + r * p.out_row + column;
            if (column + PANEL <= p.columns) {
                memcpy(out, result, sizeof ordered);
            } else {
                memcpy(out, result, (p.columns - column) * sizeof(float));
            }
        }
    }
}

// Multiplies `rows` rows, at most MAX_ROWS, with the panels [first, last).
template <class Format, int ROWS = MAX_ROWS>
static void multiply(const Product<Format>& p, Int rows, Int first, Int last) {
    if constexpr (ROWS > 1) {
        if (rows < ROWS) return multiply<Format, ROWS - 1>(p, rows, first, last);
    }
    // Few rows take several panels at once, or each multiply-add would wait for the one before it.
    constexpr int PANELS = 4 * ROWS <= MAX_ROWS ? 4 : 2 * ROWS <= MAX_ROWS ? 2 : 1;
    for (; first + PANELS <= last; first += PANELS) multiply_tile<Format, ROWS, PANELS>(p, first);
    if constexpr (PANELS == 4) {
        if (first + 2 <= last) multiply_tile<Format, ROWS, 2>(p, first), first += 2;
    }
    if (first < last) multiply_tile<Format, ROWS, 1>(p, first);
}
