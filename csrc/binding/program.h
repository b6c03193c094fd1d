// `Program` runs the kernels of one pass of a plan in order, without returning to Python between them. `Compiled` in
// qlayers/runtime/interpreters.py builds it once, and passes the sizes and the tensors of each run.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "binding/call.h"

namespace qlayers {

class Program {
  public:
    // An entry of a stage's call that each run fills in.
    struct Binding {
        enum Kind { size, sizes, block } kind;
        int entry;
        Index place;  // in the table of sizes, or among the blocks
    };
    struct Stage {
        int kernel;  // its row in every level's table
        bool backward, wants_bfloat16;
        std::vector<Call::Entry> entries;
        std::vector<Binding> bindings;
    };

    // A block is the memory of one tensor. The first `tensors` blocks are the caller's, and one of those is the
    // workspace that holds the next `packed` blocks. Each other block is allocated from its first stage to its last.
    Index tensors = 0, packed = 0, workspace = 0;
    std::vector<Index> bytes;  // each block's place in the table of sizes
    std::vector<Stage> stages;

    // Copies a string into memory that lasts as long as the program.
    const char* keep(const char* text) { return texts_.emplace_back(text).c_str(); }

    void find_lifetimes() {
        last_stage_.assign(bytes.size(), 0);
        for (std::size_t index = 0; index < stages.size(); ++index)
            for (const Binding& binding : stages[index].bindings)
                if (binding.kind == Binding::block) last_stage_[binding.place] = index;
    }

    // `addresses` has a place for every block, and holds those of the caller's tensors.
    void run(const Kernel* kernels, int threads, bool has_bfloat16, const Index* sizes,
             std::vector<void*>& addresses) const {
        for (Index block = tensors, next = packed ? Index(addresses[workspace]) : 0; block < tensors + packed;
             ++block) {
            addresses[block] = reinterpret_cast<void*>(round_up(next, 64));
            next = Index(addresses[block]) + sizes[bytes[block]];
        }
        const std::unique_ptr<Scratch<char>[]> temporaries(new Scratch<char>[bytes.size()]);
        Call call;
        call.threads = threads;
        for (std::size_t index = 0; index < stages.size(); ++index) {
            const Stage& stage = stages[index];
            call.backward = stage.backward, call.bfloat16 = has_bfloat16 && stage.wants_bfloat16;
            call.count = int(std::copy(stage.entries.begin(), stage.entries.end(), call.entries) - call.entries);
            for (const auto [kind, position, place] : stage.bindings) {
                Call::Entry& entry = call.entries[position];
                if (kind == Binding::size) entry.number = double(entry.integer = sizes[place]);
                if (kind == Binding::sizes) entry.address = const_cast<Index*>(sizes + place);
                if (kind != Binding::block) continue;
                // A temporary has no `bytes`, since `Scratch` has already asked for huge pages.
                if (place < tensors) entry.bytes = sizes[bytes[place]];
                if (!addresses[place]) addresses[place] = temporaries[place].reserve(sizes[bytes[place]] + 1);
                entry.address = addresses[place];
            }
            (stage.backward ? kernels[stage.kernel].backward : kernels[stage.kernel].forward)(call);
            for (const Binding& binding : stage.bindings)
                if (binding.kind == Binding::block && last_stage_[binding.place] == index)
                    temporaries[binding.place].release();
        }
    }

  private:
    std::deque<std::string> texts_;
    std::vector<std::size_t> last_stage_;
};

}  // namespace qlayers
