// The product of a few rows with panels of the cache. A panel is PANEL columns, stored row after row.
//
// Each output is one running sum in a fixed order, so a row's result does not depend on the rows computed with it.
#pragma once

#include "simd.h"

struct Product {
    const float* x;
    Int x_row;  // the stride between rows
    const float* w;
    Int w_panel, w_step;  // strides between panels, and along the sum
    float* out;
    Int out_row, depth;
    Int ahead;  // how far to prefetch, in elements
};

// The panels first_panel, first_panel + gap, ...
template <int ROWS, int PANELS>
static void multiply_tile(const Product& p, Int first_panel, Int gap) {
    Vec sums[ROWS][PANELS][2] = {};
    const float *x = p.x, *w = p.w + first_panel * p.w_panel;
    const Int stride = gap * p.w_panel, x_row = p.x_row, w_step = p.w_step, ahead = p.ahead;
    for (Int left = p.depth; left; left--, x++, w += w_step) {
#pragma GCC unroll 4
        for (int panel = 0; panel < PANELS; panel++) {
            const float* row = w + panel * stride;
            // A single row is faster when left to the hardware's prefetcher.
            for (int line = 0; line < PANEL && ROWS > 1; line += 16) __builtin_prefetch(row + ahead + line, 0, 2);
            const Vec a = load(row), b = load(row + LANES);
#pragma GCC unroll 12
            for (int r = 0; r < ROWS; r++) multiply_add(sums[r][panel], splat(x[r * x_row]), a, b);
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * PANELS * 2; i++) {
        const int r = i / 2 / PANELS, panel = i / 2 % PANELS;
        const Int column = (first_panel + panel * gap) * PANEL + i % 2 * LANES;
        store(p.out + r * p.out_row + column, sums[r][panel][i % 2]);
    }
}

// Multiplies `rows` rows, at most MAX_ROWS, with the panels [first, last). `out` has room for whole panels.
template <int ROWS = MAX_ROWS>
static void multiply(const Product& p, Int rows, Int first, Int last) {
    if constexpr (ROWS > 1) {
        if (rows < ROWS) return multiply<ROWS - 1>(p, rows, first, last);
    }
    // Few rows take several panels at once, or each multiply-add would wait for the one before it. Each of those
    // works through its own part of the range, so that it reads one unbroken stream.
    constexpr int PANELS = 4 * ROWS <= MAX_ROWS ? 4 : 2 * ROWS <= MAX_ROWS ? 2 : 1;
    const Int gap = (last - first) / PANELS;
    for (Int i = 0; i < gap; i++) multiply_tile<ROWS, PANELS>(p, first + i, gap);
    first += gap * PANELS;
    if constexpr (PANELS == 4) {
        if (first + 2 <= last) multiply_tile<ROWS, 2>(p, first, 1), first += 2;
    }
    if (first < last) multiply_tile<ROWS, 1>(p, first, 1);
}
