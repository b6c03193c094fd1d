// One pass of an operation, as the Python binding hands it to a SIMD level. Everything has the name that the
// operation's record in qlayers/ops/ gives it. Tensors are contiguous unless they have a layout, and complex numbers
// are interleaved floats.
#pragma once

#include "binding/runtime.h"

namespace qlayers {

enum class Dtype { other, float32, bfloat16, float16, complex64, complex128 };

struct MissingName {
    const char *name, *suffix;
};

struct IdOutOfRange {
    Index id, rows;
};

struct BadOffsets {};

struct Call {
    // Of an operand that its record lets lie as it is.
    struct Layout {
        Index steps[3];
        bool conjugated;
    };
    struct Entry {
        const char *name, *text;
        Index integer;
        double number;
        void* address;  // null for None alone
        Index bytes;
        Dtype dtype;
        Layout layout;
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
    bool is(const char* name, const char* text) const { return !std::strcmp(at(name).text, text); }
    Layout layout(const char* name, bool gradient) const {
        return at(name, gradient ? "_gradient_layout" : "_layout").layout;
    }
    Dtype dtype(const char* name) const { return at(name).dtype; }

    template <class T = float>
    const T* operand(const char* name) const {
        return static_cast<const T*>(at(name).address);
    }

    // To be filled in the forward pass. In the backward pass it is null unless the record saves it.
    template <class T = float>
    T* buffer(const char* name) const {
        if (!backward) return static_cast<T*>(to_fill(at(name)));
        const Entry* const saved = find(name, "");
        return saved ? static_cast<T*>(saved->address) : nullptr;
    }

    // Both are null in the forward pass, and an operand's gradient also where it is not wanted.
    const float* upstream(const char* result) const {
        return backward ? static_cast<const float*>(at(result, "_gradient").address) : nullptr;
    }
    template <class T = float>
    T* gradient(const char* operand) const {
        return backward ? static_cast<T*>(to_fill(at(operand, "_gradient"))) : nullptr;
    }

  private:
    const Entry* find(const char* name, const char* suffix) const {
        const std::size_t length = std::strlen(name);
        for (const Entry* entry = entries; entry < entries + count; ++entry)
            if (*entry->name == *name && !std::strncmp(entry->name, name, length) &&
                !std::strcmp(entry->name + length, suffix))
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

// Each level is the same source, compiled for one instruction set.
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
