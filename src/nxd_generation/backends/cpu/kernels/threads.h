// Parallel loops on PyTorch's own OpenMP threads. A second pool would fight them for the cores.
#pragma once

#include <atomic>
#include <vector>

#include "simd.h"

typedef void (*Fork)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

static Fork fork_threads = nullptr;  // GOMP_parallel, which LLVM's and Intel's runtimes export too
static thread_local int thread_count = 1;

// Calls body(task) for each task below `tasks`. Threads take the next free one, so a slow core delays nobody.
template <class Body>
static void parallel_for(Int tasks, bool worthwhile, Body body) {
    struct Loop {
        Body& body;
        Int tasks;
        std::atomic<Int> next;
    } loop{body, tasks, {0}};
    auto work = [](void* data) {
        Loop& loop = *static_cast<Loop*>(data);
        for (Int task; (task = loop.next.fetch_add(1, std::memory_order_relaxed)) < loop.tasks;) loop.body(task);
    };
    if (worthwhile && tasks > 1 && thread_count > 1 && fork_threads) {
        fork_threads(work, &loop, thread_count, 0);
    } else {
        work(&loop);
    }
}

// Calls body(row) for each row, on all threads if there is enough to do.
template <class Body>
static void each_row(Int rows, Int width, Body body) {
    const Int tasks = rows * width > 16384 ? thread_count : 1;
    parallel_for(tasks, true, [&](Int task) {
        for (Int row = task * rows / tasks; row < (task + 1) * rows / tasks; row++) body(row);
    });
}

// This thread's memory for one `Use`. It only grows, so a step allocates nothing.
template <class T, class Use>
static T* scratch(Int count) {
    static thread_local std::vector<T> memory;
    if (Int(memory.size()) < count) memory.resize(count);
    return memory.data();
}
