// Thread pool access and scratch memory.
//
// This file and the standard headers are included before a SIMD level selects its instruction set, so their code is
// safe on any CPU.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace qlayers {

using Index = std::int64_t;

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A non-owning reference to a callable. Unlike a template parameter, it does not compile the callee again for each
// caller.
template <class Signature>
class Callback;

template <class... Arguments>
class Callback<void(Arguments...)> {
  public:
    template <class F>
    Callback(const F& function)
        : object_(&function),
          invoke_([](const void* object, Arguments... arguments) { (*static_cast<const F*>(object))(arguments...); }) {}
    void operator()(Arguments... arguments) const { invoke_(object_, arguments...); }

  private:
    const void* object_;
    void (*invoke_)(const void*, Arguments...);
};

// Points to torch's `torch_parallel_for`. A thread pool of our own would compete with torch's for the cores.
using ParallelFor = int (*)(Index begin, Index end, Index grain, void (*work)(Index, Index, void*), void* context);
inline ParallelFor parallel_for = nullptr;

// Runs task(index, worker) for each index below `tasks`, where `worker` is below `threads`. Which worker gets a task
// varies between runs, so `worker` may select scratch memory but must not affect the order of a sum.
inline void parallel(int threads, Index tasks, Callback<void(Index, int)> task) {
    if (threads <= 1 || tasks <= 1 || !parallel_for) {
        for (Index index = 0; index < tasks; ++index) task(index, 0);
        return;
    }
    struct Queue {
        Callback<void(Index, int)> task;
        Index tasks;
        std::atomic<Index> next{0};
        std::atomic<bool> failed{false};
        std::exception_ptr error{};
    } queue{task, tasks};
    const auto work = [](Index worker, Index, void* context) {
        Queue& queue = *static_cast<Queue*>(context);
        try {
            for (Index index; !queue.failed && (index = queue.next++) < queue.tasks;) queue.task(index, int(worker));
        } catch (...) {
            if (!queue.failed.exchange(true)) queue.error = std::current_exception();
        }
    };
    parallel_for(0, std::min<Index>(threads, tasks), 1, work, &queue);
    if (queue.error) std::rethrow_exception(queue.error);
}

// The number of threads that is worth starting for a job that touches this many floats.
inline int threads_for(int threads, double floats) { return int(std::clamp(floats / 32768, 1.0, double(threads))); }

// Runs body(begin, end, worker) over ranges of items that each touch about `floats` floats.
inline void parallel_ranges(int threads, Index items, Index floats, Callback<void(Index, Index, int)> body) {
    threads = threads_for(threads, double(items) * double(floats + 32));
    // Long ranges keep two threads from waiting for the same huge page to be faulted in.
    const Index step = std::max<Index>(1, ceil_div(items, threads == 1 ? 1 : 4 * threads));
    parallel(threads, ceil_div(items, step),
             [&](Index range, int worker) { body(range * step, std::min(items, (range + 1) * step), worker); });
}

using Clock = std::chrono::steady_clock;

// Whether this address was also passed within the last second, as happens in a training loop.
inline bool seen_recently(const void* start) {
    static thread_local std::pair<const void*, Clock::time_point> recent[16];
    auto* entry = std::find_if(recent, std::end(recent), [=](auto seen) { return seen.first == start; });
    const bool again = entry != std::end(recent) && Clock::now() - entry->second < std::chrono::seconds(1);
    if (entry == std::end(recent))
        entry = std::min_element(recent, std::end(recent), [](auto a, auto b) { return a.second < b.second; });
    return *entry = {start, Clock::now()}, again;
}

// Asks Linux for transparent huge pages, since faulting memory in by small pages is several times slower than writing
// it.
//
// Huge pages are slower still if the system must compact memory for them, or a virtual machine must get them back from
// its host. A loop pays that cost only once. For other memory, the first page of each stretch is timed, and after a
// slow one the rest is left to small pages.
inline void prefer_huge_pages([[maybe_unused]] const void* start, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
    constexpr Index PAGE = 2 << 20, STRETCH = 8 * PAGE;
    constexpr int POPULATE_WRITE = 23;  // older headers lack the name, and older kernels refuse it at once
    if (!start || bytes < 2 * PAGE) return;
    const auto advise = [](Index at, Index length, int advice) {
        madvise(reinterpret_cast<void*>(at), length, advice);
    };
    const Index begin = round_up(Index(start), PAGE), end = (Index(start) + bytes) / PAGE * PAGE;
    if (seen_recently(start)) return advise(begin, end - begin, MADV_HUGEPAGE);
    for (Index first = begin; first < end; first += STRETCH) {
        const auto before = Clock::now();
        advise(first, PAGE, MADV_HUGEPAGE), advise(first, PAGE, POPULATE_WRITE);
        if (Clock::now() - before > std::chrono::milliseconds(1)) return;
        advise(first, std::min(STRETCH, end - first), MADV_HUGEPAGE);
    }
#endif
}

struct OutOfMemory {
    double bytes;
};

// Uninitialised memory, aligned to a cache line.
template <class T>
class Scratch {
  public:
    Scratch() = default;
    explicit Scratch(Index count) { reserve(count); }
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;
    ~Scratch() { std::free(block_); }

    // Makes room for `count` items. Growing discards the contents.
    T* reserve(Index count) {
        if (count <= capacity_) return data_;
        std::free(block_);
        capacity_ = 0;
        block_ = count < (Index(1) << 56) ? std::malloc(count * sizeof(T) + 63) : nullptr;
        if (!block_) throw OutOfMemory{double(count) * sizeof(T)};
        data_ = reinterpret_cast<T*>(round_up(Index(block_), 64));
        capacity_ = count;
        prefer_huge_pages(data_, count * sizeof(T));
        return data_;
    }
    void release() { std::free(std::exchange(block_, nullptr)), capacity_ = 0; }
    operator T*() const { return data_; }

  private:
    void* block_ = nullptr;
    T* data_ = nullptr;
    Index capacity_ = 0;
};

// A separate array of floats for each worker thread.
class WorkerScratch {
  public:
    WorkerScratch(int threads, Index floats) : stride_(round_up(floats, 32)), memory_(threads * stride_) {}
    float* operator[](int worker) const { return memory_ + worker * stride_; }

  private:
    Index stride_;
    Scratch<float> memory_;
};

}  // namespace qlayers
