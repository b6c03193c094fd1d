// A list of gates on kets. The backward pass starts from the result and undoes the gates one by one, on the kets and
// on their gradient alike, so nothing else is kept.
#pragma once

#include "circuit/block.h"
#include "circuit/program.h"
#include "circuit/quaternion.h"
#include "circuit/step.h"

// A tile is what one vector's lanes serve: W samples, or one.
struct Circuit : Pass {
    explicit Circuit(const Call& call) : Pass(call) {}

    const float *const angles = call.operand("angles"), *const shared = call.operand("shared");
    const float *const start = call.operand("start"), *const upstream = call.upstream("result");
    float *const result = call.buffer("result"), *const angles_gradient = call.gradient("angles");
    float *const shared_gradient = call.gradient("shared"), *const start_gradient = call.gradient("start");
    const Index floats = 2 * call.size("dim"), slots = angles ? call.size("slots") : 0;
    const Index tile = samples_in_lanes() ? W : 1, tiles = ceil_div(batch, tile);
    const Program program{call.text(tile == W ? "lanes_table" : "table"), tile == W ? 0 : __builtin_ctz(W), shared};
    const Index pieces = Index(program.pieces.size()), stages = Index(program.stages.size());
    const bool is_deep = program.steps.size() > 48;  // enough for the rounding of gates to show

    // A lone sample needs shuffles and builds its gates in every lane, but it leaves no lane or thread idle.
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
    // In vectors. The transposes may write W more than they are asked for.
    static Index room(const Circuit& c) {
        return 4 * c.program.size + 2 + spare_room(c) + 3 * c.slots + W + 3 * c.pieces;
    }

    Worker(const Circuit& c, float* memory, Index tile)
        : c_(c),
          ket_(reinterpret_cast<Complex*>(memory)),
          gradient_(ket_ + c.program.size + 1),  // so that the two do not compete for the same lines of the cache
          turns_(gradient_ + c.program.size),
          spare_(reinterpret_cast<Vec*>(turns_ + c.slots)),
          slot_sums_(spare_ + spare_room(c)),
          torques_(reinterpret_cast<Torque<Vec>*>(slot_sums_ + c.slots + W)) {
        if (c.call.backward) clear(torques_, c.pieces);
        move_to(tile);
    }

    void move_to(Index tile) {
        first_ = tile * c_.tile, samples_ = std::min(c_.tile, c_.batch - first_);
        const float* const angles = c_.angles + first_ * c_.slots;
        if (c_.tile == W) {
            into_lanes(angles, samples_, c_.slots, spare_);
            for (Index slot = 0; slot < c_.slots; ++slot) turns_[slot] = rotation(spare_[slot] * 0.5f);
        } else {
            for (Index slot = 0; slot < c_.slots; slot += W) {
                const Complex turns = rotation(load(angles + slot, c_.slots - slot) * 0.5f);
                for (int lane = 0; lane < std::min<Index>(W, c_.slots - slot); ++lane)
                    turns_[slot + lane] = {splat(turns.re[lane]), splat(turns.im[lane])};
            }
        }
        if (c_.call.backward) clear(slot_sums_, c_.slots);
    }

    // The stages work in place in the result.
    void forward(Index index, Index block) {
        const Program& program = c_.program;
        const Stage& stage = program.stages[index];
        const std::uint32_t size = program.size;
        float* const result = c_.result + first_ * c_.floats;
        const Complex phase = {splat(program.phase[0]), splat(program.phase[1])};
        std::uint32_t filled = stage.live;
        if (index > 0) {
            read(result, Form::split, stage.places, block, filled, ket_);
        } else if (c_.start) {
            read(c_.start + first_ * c_.floats, Form::interleaved, program.start_places, block, filled, ket_);
            if (program.phase[0] != 1) scale(ket_, phase);
        } else {
            put(ket_, c_.tile == W ? phase : Complex{Vec{program.phase[0]}, Vec{program.phase[1]}}), filled = 1;
        }
        clear(ket_ + filled, size - filled);
        Vec drift = {};
        for (int place = stage.first_step; place < stage.end_step; ++place) {
            const Step& step = program.steps[place];
            run_step<false>(step, gate_of(step, drift), block * size, ket_);
        }
        write(ket_, size, stage.places, block, form_after(index), result);
    }

    // `between` holds the ket and then its gradient from one stage to the next.
    void backward(Index index, Index block, float* between) {
        const Program& program = c_.program;
        const Stage& stage = program.stages[index];
        const std::uint32_t size = program.size;
        const Form form = form_after(index);
        const Index offset = first_ * c_.floats;
        read(form == Form::split ? between : c_.result + offset, form, stage.places, block, size, ket_);
        read(form == Form::split ? between + c_.floats : c_.upstream + offset, form, stage.places, block, size,
             gradient_);
        Vec drift = {};
        for (int place = stage.end_step; place-- > stage.first_step;) {
            const Step& step = program.steps[place];
            Torque<Vec> torque;
            run_step<true>(step, gate_of(step, drift), block * size, ket_, gradient_, &torque);
            pull_back(step, {torque.x, torque.y, torque.z});
        }
        if (index > 0) {
            write(ket_, stage.live, stage.places, block, Form::split, between);
            write(gradient_, stage.live, stage.places, block, Form::split, between + c_.floats);
        } else if (c_.start_gradient) {
            if (program.phase[0] != 1) scale(gradient_, {splat(program.phase[0]), splat(-program.phase[1])});
            write(gradient_, size, program.start_places, block, Form::interleaved, c_.start_gradient + offset);
        }
    }

    // Once all the blocks of the tile are done.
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
            if (c_.program.pieces[piece].slot >= 0) continue;
            const Torque<Vec>& torque = torques_[piece];
            sums[piece].x += sum(torque.x), sums[piece].y += sum(torque.y), sums[piece].z += sum(torque.z);
        }
    }

  private:
    static Index spare_room(const Circuit& c) { return c.tile == W ? std::max(c.floats, c.slots) + W : 0; }

    Form form_after(Index stage) const { return stage + 1 == c_.stages ? Form::interleaved : Form::split; }

    void read(const float* kets, Form form, const Places& places, Index block, std::uint32_t count, Complex* vectors) {
        if (c_.tile == W) load_samples(kets, samples_, places, spare_, vectors);
        else load_block(kets, form, places, block, count, vectors);
    }

    void write(const Complex* vectors, std::uint32_t count, const Places& places, Index block, Form form, float* kets) {
        if (c_.tile == W) store_samples(vectors, places, spare_, samples_, kets);
        else store_block(vectors, count, places, block, form, kets);
    }

    void scale(Complex* vectors, Complex factor) const {
        for (std::uint32_t i = 0; i < c_.program.size; ++i) put(vectors + i, get(vectors + i) * factor);
    }

    INLINE Quaternion<Vec> gate_of(const Piece& piece) const {
        const Quaternion<float>& q = piece.gate;
        if (piece.slot < 0) return {splat(q.w), splat(q.x), splat(q.y), splat(q.z)};
        const Complex turn = turns_[piece.slot];
        return {turn.re, turn.im * q.x, turn.im * q.y, turn.im * q.z};
    }

    INLINE Quaternion<Vec> gate_of(const Step& step, Vec& drift) const {
        if (step.first_piece == step.end_piece) return {splat(1), Vec{}, Vec{}, Vec{}};
        Quaternion<Vec> gate = gate_of(c_.program.pieces[step.first_piece]);
        for (int piece = step.first_piece + 1; piece < step.end_piece; ++piece)
            gate = after(gate_of(c_.program.pieces[piece]), gate);
        if (c_.is_deep && !step.controlled) take_out_drift(gate, drift);
        return gate;
    }

    // Shares out the torque after a step among its pieces.
    INLINE void pull_back(const Step& step, Torque<Vec> torque) {
        for (int index = step.end_piece; index-- > step.first_piece;) {
            const Piece& piece = c_.program.pieces[index];
            const Quaternion<float>& axis = piece.gate;
            if (piece.slot < 0)
                torques_[index].x += torque.x, torques_[index].y += torque.y, torques_[index].z += torque.z;
            else slot_sums_[piece.slot] += (torque.x * axis.x + torque.y * axis.y + torque.z * axis.z) * 0.5f;
            if (index > step.first_piece) torque = before(gate_of(piece), torque);
        }
    }

    const Circuit& c_;
    Complex *const ket_, *const gradient_, *const turns_;  // a turn is cos + i sin of half a sample's angle
    Vec *const spare_, *const slot_sums_;
    Torque<Vec>* const torques_;  // after each shared piece
    Index first_, samples_;
};

// The work is cut into parts: runs of tiles, or for a few wide kets runs of each stage's blocks. A part has sums of its
// own, and those are added in order, so the gradients do not depend on which thread took which part.
template <bool Backward>
void simulate(const Circuit& c) {
    const double work =
        double(c.batch) * double(c.floats) * double(c.program.steps.size() + 4) * (Backward ? 0.5 : 0.2);
    const int threads = threads_for(c.threads, work);
    const bool within = c.program.stages.back().places.block_count > 1 && c.batch < 0.8 * round_up(c.batch, threads);
    const Index most = std::max(32, 4 * threads), parts = within ? most : std::min(most, c.tiles);
    const WorkerScratch memory(threads, W * Worker::room(c));
    const WorkerScratch between(within ? 1 : threads, Backward && c.stages > 1 ? 2 * c.floats : 0);
    std::vector<Torque<double>> torques(c.shared_gradient ? parts * c.pieces : 0);
    const auto stage_at = [&](Index turn) { return Backward ? c.stages - 1 - turn : turn; };
    const auto run_blocks = [&](Worker& worker, Index stage, Index part, Index count, float* between) {
        const Index blocks = c.program.stages[stage].places.block_count;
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
            const Index stage = stage_at(turn), count = std::min(parts, c.program.stages[stage].places.block_count);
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
        c.program.pull_back(c.program.pieces[piece], total, gradient.data());
    }
    std::copy(gradient.begin(), gradient.end(), c.shared_gradient);
}

inline void forward(const Call& call) { simulate<false>(Circuit(call)); }

inline void backward(const Call& call) { simulate<true>(Circuit(call)); }
