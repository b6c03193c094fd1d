// Applies a list of gates to kets.
//
// The backward pass uses the adjoint method. It starts from the result and undoes the gates one by one, on both the
// kets and their gradient, so no intermediate state is kept.
#pragma once

#include "binding/pass.h"
#include "circuit/block.h"
#include "circuit/quaternion.h"
#include "circuit/schedule.h"
#include "circuit/step.h"
#include "simd/batch_lanes.h"

// A tile is the set of samples that are simulated together: W of them with one in each lane, or a single one.
struct Circuit : Pass {
    explicit Circuit(const Call& call) : Pass(call) {}

    const float *const angles = call.operand("angles"), *const shared = call.operand("shared");
    const float *const start = call.operand("start"), *const upstream = call.upstream("result");
    float *const result = call.buffer("result"), *const angles_gradient = call.gradient("angles");
    float *const shared_gradient = call.gradient("shared"), *const start_gradient = call.gradient("start");
    const Index floats = 2 * call.size("dim"), slots = angles ? call.size("slots") : 0;
    const Index tile = samples_in_lanes() ? W : 1, tiles = ceil_div(batch, tile);
    const Schedule schedule{call.text(tile == W ? "lanes_table" : "table"), tile == W ? 0 : __builtin_ctz(W), shared};
    const Index pieces = Index(schedule.pieces.size()), stages = Index(schedule.stages.size());
    const bool is_deep = schedule.steps.size() > 48;  // deep enough for the rounding of the gates to show

    // A single sample needs shuffles and builds its gates in every lane, but it leaves no lane or thread idle.
    bool samples_in_lanes() const {
        if (!*call.text("table") || !*call.text("lanes_table")) return !*call.text("table");
        const int busy = threads_for(threads, double(batch) * double(floats) * 8);
        const double alone = double(ceil_div(batch, busy)) * (1.3 * double(floats) + 10 * W);
        return double(ceil_div(batch, W * busy) * W) * double(floats + 10) < alone;
    }
};

template <class T>
INLINE void clear(T* items, Index count) {
    fill_zero(reinterpret_cast<float*>(items), count * Index(sizeof(T) / sizeof(float)));
}

// One thread's memory, and its work on the blocks of a tile.
class Worker {
  public:
    // The scratch memory, in vectors. The transposes may write W more than they are asked for.
    static Index room(const Circuit& c) {
        return 4 * c.schedule.size + 2 + scratch_room(c) + 3 * c.slots + W + 3 * c.pieces;
    }

    Worker(const Circuit& c, float* memory, Index tile)
        : c_(c),
          ket_(reinterpret_cast<Complex*>(memory)),
          gradient_(ket_ + c.schedule.size + 1),  // offset, so that the two do not compete for cache sets
          turns_(gradient_ + c.schedule.size),
          scratch_(reinterpret_cast<Vec*>(turns_ + c.slots)),
          slot_sums_(scratch_ + scratch_room(c)),
          torques_(reinterpret_cast<Torque<Vec>*>(slot_sums_ + c.slots + W)) {
        if (c.call.backward) clear(torques_, c.pieces);
        move_to(tile);
    }

    void move_to(Index tile) {
        first_ = tile * c_.tile, samples_ = std::min(c_.tile, c_.batch - first_);
        const float* const angles = c_.angles + first_ * c_.slots;
        if (c_.tile == W) {
            into_lanes(angles, samples_, c_.slots, scratch_);
            for (Index slot = 0; slot < c_.slots; ++slot) turns_[slot] = exp_i(scratch_[slot] * 0.5f);
        } else {
            for (Index slot = 0; slot < c_.slots; slot += W) {
                const Complex turns = exp_i(load(angles + slot, c_.slots - slot) * 0.5f);
                for (int lane = 0; lane < std::min<Index>(W, c_.slots - slot); ++lane)
                    turns_[slot + lane] = {splat(turns.re[lane]), splat(turns.im[lane])};
            }
        }
        if (c_.call.backward) clear(slot_sums_, c_.slots);
    }

    // Runs one stage on one block. The stages work in place in the result.
    void forward(Index index, Index block) {
        const Schedule& schedule = c_.schedule;
        const Stage& stage = schedule.stages[index];
        const std::uint32_t size = schedule.size;
        float* const result = c_.result + first_ * c_.floats;
        const Complex phase = {splat(schedule.phase[0]), splat(schedule.phase[1])};
        std::uint32_t filled = stage.live;
        if (index > 0) {
            read(result, KetLayout::split, stage.places, block, filled, ket_);
        } else if (c_.start) {
            read(c_.start + first_ * c_.floats, KetLayout::interleaved, schedule.start_places, block, filled, ket_);
            if (schedule.phase[0] != 1) scale(ket_, phase);
        } else {
            put(ket_, c_.tile == W ? phase : Complex{Vec{schedule.phase[0]}, Vec{schedule.phase[1]}}), filled = 1;
        }
        clear(ket_ + filled, size - filled);
        Vec drift = {};
        for (int place = stage.first_step; place < stage.end_step; ++place) {
            const Step& step = schedule.steps[place];
            run_step<false>(step, gate_of(step, drift), block * size, ket_);
        }
        write(ket_, size, stage.places, block, layout_after(index), result);
    }

    // Undoes one stage on one block. `between` carries the ket and then its gradient from one stage to the next.
    void backward(Index index, Index block, float* between) {
        const Schedule& schedule = c_.schedule;
        const Stage& stage = schedule.stages[index];
        const std::uint32_t size = schedule.size;
        const KetLayout layout = layout_after(index);
        const Index offset = first_ * c_.floats;
        read(layout == KetLayout::split ? between : c_.result + offset, layout, stage.places, block, size, ket_);
        read(layout == KetLayout::split ? between + c_.floats : c_.upstream + offset, layout, stage.places, block, size,
             gradient_);
        Vec drift = {};
        for (int place = stage.end_step; place-- > stage.first_step;) {
            const Step& step = schedule.steps[place];
            Torque<Vec> torque;
            run_step<true>(step, gate_of(step, drift), block * size, ket_, gradient_, &torque);
            pull_back(step, {torque.x, torque.y, torque.z});
        }
        if (index > 0) {
            write(ket_, stage.live, stage.places, block, KetLayout::split, between);
            write(gradient_, stage.live, stage.places, block, KetLayout::split, between + c_.floats);
        } else if (c_.start_gradient) {
            if (schedule.phase[0] != 1) scale(gradient_, {splat(schedule.phase[0]), splat(-schedule.phase[1])});
            write(gradient_, size, schedule.start_places, block, KetLayout::interleaved, c_.start_gradient + offset);
        }
    }

    // Call this once all blocks of the tile are done.
    void write_angles_gradient() const {
        float* const gradient = c_.angles_gradient + first_ * c_.slots;
        if (c_.tile == W) return out_of_lanes(slot_sums_, samples_, c_.slots, gradient);
        for (Index slot = 0; slot < c_.slots; ++slot) gradient[slot] = sum(slot_sums_[slot]);
    }

    void add_slot_sums(double* sums) const {
        for (Index slot = 0; slot < c_.slots; ++slot) sums[slot] += sum(slot_sums_[slot]);
    }

    void add_torques(Torque<double>* sums) const {
        for (Index piece = 0; piece < c_.pieces; ++piece) {
            if (c_.schedule.pieces[piece].slot >= 0) continue;
            const Torque<Vec>& torque = torques_[piece];
            sums[piece].x += sum(torque.x), sums[piece].y += sum(torque.y), sums[piece].z += sum(torque.z);
        }
    }

  private:
    static Index scratch_room(const Circuit& c) { return c.tile == W ? std::max(c.floats, c.slots) + W : 0; }

    KetLayout layout_after(Index stage) const {
        return stage + 1 == c_.stages ? KetLayout::interleaved : KetLayout::split;
    }

    void read(const float* kets, KetLayout layout, const Places& places, Index block, std::uint32_t count,
              Complex* vectors) {
        if (c_.tile == W) load_samples(kets, samples_, places, scratch_, vectors);
        else load_block(kets, layout, places, block, count, vectors);
    }

    void write(const Complex* vectors, std::uint32_t count, const Places& places, Index block, KetLayout layout,
               float* kets) {
        if (c_.tile == W) store_samples(vectors, places, scratch_, samples_, kets);
        else store_block(vectors, count, places, block, layout, kets);
    }

    void scale(Complex* vectors, Complex factor) const {
        for (std::uint32_t i = 0; i < c_.schedule.size; ++i) put(vectors + i, get(vectors + i) * factor);
    }

    INLINE Quaternion<Vec> gate_of(const Piece& piece) const {
        const Quaternion<float>& q = piece.gate;
        if (piece.slot < 0) return {splat(q.w), splat(q.x), splat(q.y), splat(q.z)};
        const Complex turn = turns_[piece.slot];
        return {turn.re, turn.im * q.x, turn.im * q.y, turn.im * q.z};
    }

    INLINE Quaternion<Vec> gate_of(const Step& step, Vec& drift) const {
        if (step.first_piece == step.end_piece) return {splat(1), Vec{}, Vec{}, Vec{}};
        Quaternion<Vec> gate = gate_of(c_.schedule.pieces[step.first_piece]);
        for (int piece = step.first_piece + 1; piece < step.end_piece; ++piece)
            gate = after(gate_of(c_.schedule.pieces[piece]), gate);
        if (c_.is_deep && !step.controlled) take_out_drift(gate, drift);
        return gate;
    }

    // Distributes the torque after a step among its pieces.
    INLINE void pull_back(const Step& step, Torque<Vec> torque) {
        for (int index = step.end_piece; index-- > step.first_piece;) {
            const Piece& piece = c_.schedule.pieces[index];
            const Quaternion<float>& axis = piece.gate;
            if (piece.slot < 0)
                torques_[index].x += torque.x, torques_[index].y += torque.y, torques_[index].z += torque.z;
            else slot_sums_[piece.slot] += (torque.x * axis.x + torque.y * axis.y + torque.z * axis.z) * 0.5f;
            if (index > step.first_piece) torque = before(gate_of(piece), torque);
        }
    }

    const Circuit& c_;
    Complex *const ket_, *const gradient_, *const turns_;  // a turn is cos + i sin of half a sample's angle
    Vec *const scratch_, *const slot_sums_;
    Torque<Vec>* const torques_;  // after each shared piece
    Index first_, samples_;
};

// The work is split into parts: ranges of tiles or, for a few wide kets, ranges of each stage's blocks. Each part has
// its own sums, and those are added in order, so the gradients do not depend on which thread took which part.
template <bool Backward>
void simulate(const Circuit& c) {
    const double work =
        double(c.batch) * double(c.floats) * double(c.schedule.steps.size() + 4) * (Backward ? 0.5 : 0.2);
    const int threads = threads_for(c.threads, work);
    const bool within = c.schedule.stages.back().places.block_count > 1 && c.batch < 0.8 * round_up(c.batch, threads);
    const Index most = std::max(32, 4 * threads), parts = within ? most : std::min(most, c.tiles);
    const WorkerScratch memory(threads, W * Worker::room(c));
    const WorkerScratch between(within ? 1 : threads, Backward && c.stages > 1 ? 2 * c.floats : 0);
    std::vector<Torque<double>> torques(c.shared_gradient ? parts * c.pieces : 0);
    const auto stage_at = [&](Index turn) { return Backward ? c.stages - 1 - turn : turn; };
    const auto run_blocks = [&](Worker& worker, Index stage, Index part, Index count, float* between) {
        const Index blocks = c.schedule.stages[stage].places.block_count;
        for (Index block = blocks * part / count; block < blocks * (part + 1) / count; ++block) {
            if constexpr (Backward) worker.backward(stage, block, between);
            else worker.forward(stage, block);
        }
    };

    if (!within) {
        parallel(threads, parts, [&](Index part, int thread) {
            const Index first = c.tiles * part / parts;
            Worker worker(c, memory[thread], first);
            for (Index tile = first; tile < c.tiles * (part + 1) / parts; ++tile) {
                if (tile > first) worker.move_to(tile);
                for (Index turn = 0; turn < c.stages; ++turn) run_blocks(worker, stage_at(turn), 0, 1, between[thread]);
                if (c.angles_gradient) worker.write_angles_gradient();
            }
            if (c.shared_gradient) worker.add_torques(torques.data() + part * c.pieces);
        });
    }
    for (Index sample = 0; within && sample < c.batch; ++sample) {
        std::vector<double> slot_sums(c.angles_gradient ? parts * c.slots : 0);
        for (Index turn = 0; turn < c.stages; ++turn) {
            const Index stage = stage_at(turn), count = std::min(parts, c.schedule.stages[stage].places.block_count);
            parallel(threads, count, [&](Index part, int thread) {
                Worker worker(c, memory[thread], sample);
                run_blocks(worker, stage, part, count, between[0]);
                if (c.angles_gradient) worker.add_slot_sums(slot_sums.data() + part * c.slots);
                if (c.shared_gradient) worker.add_torques(torques.data() + part * c.pieces);
            });
        }
        for (Index slot = 0; c.angles_gradient && slot < c.slots; ++slot) {
            double total = 0;
            for (Index part = 0; part < parts; ++part) total += slot_sums[part * c.slots + slot];
            c.angles_gradient[sample * c.slots + slot] = float(total);
        }
    }

    if (!c.shared_gradient) return;
    std::vector<double> gradient(c.call.size("shared_slots"));
    for (Index piece = 0; piece < c.pieces; ++piece) {
        Torque<double> total = {};
        for (Index part = 0; part < parts; ++part) {
            const Torque<double>& torque = torques[part * c.pieces + piece];
            total.x += torque.x, total.y += torque.y, total.z += torque.z;
        }
        c.schedule.pull_back(c.schedule.pieces[piece], total, gradient.data());
    }
    std::copy(gradient.begin(), gradient.end(), c.shared_gradient);
}

inline void forward(const Call& call) { simulate<false>(Circuit(call)); }

inline void backward(const Call& call) { simulate<true>(Circuit(call)); }
