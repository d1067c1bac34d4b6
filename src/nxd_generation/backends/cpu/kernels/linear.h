// out (rows, columns) = x (rows, depth) times a weight held as (panels, depth, PANEL), for up to three weights.
#pragma once

#include <vector>

#include "matmul.h"
#include "threads.h"

struct Matrix {
    const void* weight;
    const float* scale;
    float* out;
    Int columns;
};

struct Linear {
    Int format;  // in the order of FORMATS in instructions.py
    const float* x;
    Int rows, depth, count;
    Matrix matrices[3];
};

constexpr Int STREAM_AHEAD = 2048;  // bytes

template <class Format>
static void linear(const Linear& op) {
    typedef typename Format::Stored Stored;
    const Int tiles = ceil_div(op.rows, MAX_ROWS), panel_size = op.depth * PANEL;
    auto first_row = [&](Int tile) { return tile * op.rows / tiles; };

    // Each tile of rows is transposed, so that the kernel reads it as one stream.
    static thread_local std::vector<float> scratch;
    if (Int(scratch.size()) < op.rows * op.depth) scratch.resize(op.rows * op.depth);
    float* transposed = scratch.data();
    parallel_for(op.rows > 1 ? tiles : 0, tiles > 2, [&](Int tile) {
        const Int first = first_row(tile), rows = first_row(tile + 1) - first;
        const float* from = op.x + first * op.depth;
        float* to = transposed + first * op.depth;
        for (Int r = 0; r < rows; r++) {
            for (Int k = 0; k < op.depth; k++) to[k * rows + r] = from[r * op.depth + k];
        }
    });
    const float* x = op.rows > 1 ? transposed : op.x;

    auto run = [&](const Matrix& m, Int first_panel, Int last_panel) {
        auto product = [&](Int tile, Int ahead, Int ahead_step) {
            const Int first = first_row(tile), rows = first_row(tile + 1) - first;
            return Product<Format>{x + first * op.depth, 1, rows, static_cast<const Stored*>(m.weight), panel_size, PANEL,
                                   m.out + first * m.columns, m.columns, m.columns, op.depth, ahead, ahead_step, m.scale};
        };
        constexpr Int ROW_BYTES = PANEL * sizeof(Stored);
        if (tiles == 1) return multiply(product(0, STREAM_AHEAD, ROW_BYTES), op.rows, first_panel, last_panel);
        // The tiles reuse a panel from the cache, and each fetches its share of the next one meanwhile.
        const Int step = ceil_div(ROW_BYTES, tiles), bytes = op.depth * ROW_BYTES;
        for (Int panel = first_panel; panel < last_panel; panel++) {
            for (Int tile = 0; tile < tiles; tile++) {
                const Int rows = first_row(tile + 1) - first_row(tile);
                multiply(product(tile, bytes + tile * bytes / tiles, step), rows, panel, panel + 1);
            }
        }
    };

    Int panels = 0;
    for (Int i = 0; i < op.count; i++) panels += ceil_div(op.matrices[i].columns, PANEL);
    // Few rows are bound by memory and want long streams. With many, small tasks even out the threads.
    const Int tasks = tiles > 2 ? ceil_div(panels, 2) : smaller(panels, thread_count);
    parallel_for(tasks, op.rows * panels * panel_size > 32768, [&](Int task) {
        Int first = task * panels / tasks, last = (task + 1) * panels / tasks;
        for (Int i = 0; i < op.count && last > 0; i++) {
            const Int own = ceil_div(op.matrices[i].columns, PANEL);
            if (first < own) run(op.matrices[i], larger(first, 0), smaller(last, own));
            first -= own, last -= own;
        }
    });
}

static bool execute(const Linear& op) {
    switch (op.format) {
        case 0: linear<Float32>(op); break;
        case 1: linear<BFloat16>(op); break;
        case 2: linear<Float16>(op); break;
        case 3: linear<Int8>(op); break;
    }
    return true;
}
