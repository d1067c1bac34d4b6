// Reductions along dense rows.
#pragma once

#include <algorithm>
#include <vector>

#include "threads.h"

// In the order of _REDUCTIONS in instructions.py.
enum Reduction : Int { MEAN, SUM, MAX };

struct Reduce {
    const float* x;
    float* out;
    Int rows, width;
    Reduction reduction;
};

static float row_sum(const float* x, Int width) {
    // In blocks, which keeps the rounding error of a vocabulary-wide sum small.
    Vec total = {};
    for (Int first = 0; first < width; first += 64 * LANES) {
        Vec block = {};
        for (Int i = first; i < smaller(first + 64 * LANES, width); i += LANES)
            block += load(x + i, 1, smaller(LANES, width - i));
        total += block;
    }
    return sum_lanes(total);
}

static float row_max(const float* x, Int width) {
    Vec peaks = splat(x[0]);
    Mask is_nan = {};
    Int i = 0;
    for (; i + LANES <= width; i += LANES) {
        const Vec v = load(x + i);
        peaks = maximum(v, peaks), is_nan |= v != v;
    }
    float peak = x[0];
    for (int lane = 0; lane < LANES; lane++)
        peak = is_nan[lane] ? __builtin_nanf("") : peaks[lane] > peak ? peaks[lane] : peak;
    for (; i < width; i++) peak = x[i] > peak || x[i] != x[i] ? x[i] : peak;
    return peak;
}

static bool execute(const Reduce& op) {
    each_row(op.rows, op.width, [&](Int row) {
        const float* x = op.x + row * op.width;
        if (op.reduction == MAX)
            op.out[row] = row_max(x, op.width);
        else
            op.out[row] = row_sum(x, op.width) / (op.reduction == MEAN ? op.width : 1);
    });
    return true;
}

// The index of each dense row's first maximum.
struct Argmax {
    const float* x;
    Int* out;
    Int rows, width;
};

static bool execute(const Argmax& op) {
    for (Int row = 0; row < op.rows; row++) {
        const float* x = op.x + row * op.width;
        const Int block = 16 * LANES;
        Int best = 0;
        for (Int first = 0; first < op.width; first += block) {
            // Most blocks hold nothing better, which a vector pass shows quickly.
            if (first + block <= op.width) {
                Vec peaks = splat(x[best]);
                for (Int i = first; i < first + block; i += LANES) peaks = maximum(load(x + i), peaks);
                bool better = false;
                for (int i = 0; i < LANES; i++) better |= peaks[i] > x[best];
                if (!better) continue;
            }
            for (Int i = first; i < smaller(first + block, op.width); i++) best = x[i] > x[best] ? i : best;
        }
        op.out[row] = best;
    }
    return true;
}

// Each row's k largest, descending. Among equals the lower index leads, and a NaN counts as the lowest.
struct TopK {
    const float* x;
    float* values;
    Int* indices;
    Int rows, width, k;
};

static bool execute(const TopK& op) {
    parallel_for(op.rows, op.rows * op.width > 32768, [&](Int row) {
        const float* x = op.x + row * op.width;
        static thread_local std::vector<std::pair<float, Int>> best;  // the negated value, so that it sorts first
        auto keep = [&](Int i) { best.emplace_back(x[i] == x[i] ? -x[i] : __builtin_inff(), i); };
        auto prune = [&] {
            std::nth_element(best.begin(), best.begin() + op.k - 1, best.end());
            best.resize(op.k);
            return -best.back().first;
        };
        best.clear();
        for (Int i = 0; i < op.k; i++) keep(i);
        float floor = prune();
        const Int block = 4 * LANES;
        for (Int first = op.k; first < op.width; first += block) {
            if (first + block <= op.width) {
                Mask above = {};
                for (Int i = first; i < first + block; i += LANES) above |= load(x + i) > floor;
                int any = 0;
                for (int lane = 0; lane < LANES; lane++) any |= above[lane];
                if (!any) continue;
            }
            for (Int i = first; i < smaller(first + block, op.width); i++) {
                if (x[i] > floor) keep(i);
            }
            if (Int(best.size()) >= 2 * op.k) floor = prune();
        }
        prune();
        std::sort(best.begin(), best.end());
        for (Int i = 0; i < op.k; i++) {
            op.indices[row * op.k + i] = best[i].second, op.values[row * op.k + i] = x[best[i].second];
        }
    });
    return true;
}
