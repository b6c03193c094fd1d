// `Call`: the arguments of one forward or backward pass of a kernel.
//
// Arguments have the names that the operation's record in qlayers/ops/ gives them. Tensors are contiguous, and complex
// numbers are interleaved floats. An option that is a tuple of ints is read like an int64 tensor.
#pragma once

#include "binding/runtime.h"

namespace qlayers {

enum class Dtype { other, float32, bfloat16, float16, float64, int64, boolean, complex64, complex128 };

// Kernels throw these three errors, and module.cpp turns them into Python exceptions.
struct MissingName {
    const char *name, *suffix;
};

struct IdOutOfRange {
    Index id, rows;
};

struct BadOffsets {};

struct Call {
    struct Entry {
        const char *name, *text;
        Index integer;
        double number;
        void* address;  // null only for None; an empty tensor has an address too
        Index bytes;
        Dtype dtype;
    };
    static constexpr int CAPACITY = 64;

    int threads;
    bool backward;
    bool bfloat16;  // multiply matrices with AVX-512's bfloat16 instructions
    int count = 0;
    Entry entries[CAPACITY];

    Index size(const char* name) const { return at(name).integer; }
    double number(const char* name) const { return at(name).number; }
    const char* text(const char* name) const { return at(name).text; }
    bool is(const char* name, const char* value) const { return !std::strcmp(text(name), value); }
    Dtype dtype(const char* name) const { return at(name).dtype; }
    Index floats_per_entry(const char* name) const { return is_complex(name) ? 2 : 1; }
    bool is_complex(const char* name) const { return dtype(name) >= Dtype::complex64; }

    template <class T = float>
    const T* operand(const char* name) const {
        return static_cast<const T*>(at(name).address);
    }

    // A result, or a buffer that is kept for the backward pass. The forward pass fills it. In the backward pass it is
    // null unless the record saves it.
    template <class T = float>
    T* buffer(const char* name) const {
        if (!backward) return static_cast<T*>(to_fill(at(name)));
        const Entry* const saved = find(name, "");
        return saved ? static_cast<T*>(saved->address) : nullptr;
    }

    // The gradient of a result, and the buffer for the gradient of an operand. Both are null in the forward pass, and
    // the second is also null if that gradient is not wanted.
    template <class T = float>
    const T* upstream(const char* result) const {
        return backward ? static_cast<const T*>(at(result, "_gradient").address) : nullptr;
    }
    template <class T = float>
    T* gradient(const char* operand) const {
        return backward ? static_cast<T*>(to_fill(at(operand, "_gradient"))) : nullptr;
    }

  private:
    // Returns the rest of `text` after `prefix`, or null. Names are so short that this is faster than strncmp.
    static const char* after(const char* text, const char* prefix) {
        while (*prefix && *text == *prefix) ++text, ++prefix;
        return *prefix ? nullptr : text;
    }

    __attribute__((noinline)) const Entry* find(const char* name, const char* suffix) const {
        for (const Entry* entry = entries; entry < entries + count; ++entry)
            if (const char* rest = after(entry->name, name); rest && (rest = after(rest, suffix)) && !*rest)
                return entry;
        return nullptr;
    }

    const Entry& at(const char* name, const char* suffix = "") const {
        if (const Entry* const entry = find(name, suffix)) return *entry;
        throw MissingName{name, suffix};
    }

    static void* to_fill(const Entry& entry) { return prefer_huge_pages(entry.address, entry.bytes), entry.address; }
};

struct Kernel {
    const char* name;  // null at the end of a table
    void (*forward)(const Call&);
    void (*backward)(const Call&);
};

// Each SIMD level is the same source compiled for one instruction set, and has its own table of kernels.
namespace baseline {
extern const Kernel* const kernels;
}
namespace avx2 {
extern const Kernel* const kernels;
}
namespace avx512 {
extern const Kernel* const kernels;
}

}  // namespace qlayers
