// Runs a list of instructions. Each is WORDS 64-bit words: an opcode, then the fields of its struct.
#pragma once

#include "threads.h"

constexpr int WORDS = 28;

// In the order of Opcode in instructions.py.
enum Opcode : Int {
    LINEAR, WRITE_CACHE, ATTENTION, ELEMENTWISE, REDUCE, ARGMAX, TOP_K, NORM, ROTATE, LAYER_NORM, LOW_RANK,
    BLOCK_LINEAR, WRITE_NARROW_CACHE, NARROW_ATTENTION, CONVOLVE, SCAN
};

template <class Instruction>
static bool decode(const Int* words) {
    static_assert(sizeof(Instruction) < WORDS * sizeof(Int));
    Instruction instruction;
    memcpy(&instruction, words + 1, sizeof instruction);
    return execute(instruction);
}

// Another library's `nxd_run`, for the instructions that this one lacks.
typedef int (*Other)(const Int* program, int instructions, int threads, void*);

static bool step(const Int* words, Other other);  // each library has its own

// Nothing else is visible, so that libraries for different instruction sets never share a function.
#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int nxd_panel() { return PANEL; }

EXPORT void nxd_share_threads(Fork fork) { fork_threads = fork; }

// Returns 0, or 1 if an instruction met a slot or position outside the cache.
EXPORT int nxd_run(const Int* program, int instructions, int threads, Other other) {
    thread_count = threads;
    for (int i = 0; i < instructions; i++) {
        if (!step(program + i * WORDS, other)) return 1;
    }
    return 0;
}
