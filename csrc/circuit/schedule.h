// A circuit's schedule, parsed from the table that qlayers/ops/circuit/circuit.py writes.
// qlayers/ops/circuit/schedule.py explains stages, steps, blocks and live bits.
#pragma once

#include "circuit/quaternion.h"
#include "circuit/step.h"

// A rotation's angle belongs to each sample, is shared by the batch, or is a constant.
enum AngleSource { SAMPLE, SHARED, FIXED };

// The cosine and sine of k pi / 8, with exact zeros.
inline void eighth_of_pi(int k, double& cos, double& sin) {
    static constexpr double quadrant[] = {1, 0.9238795325112867, 0.7071067811865476, 0.3826834323650898, 0};
    cos = quadrant[k % 4], sin = quadrant[4 - k % 4];
    for (int turn = 0; turn < k / 4; ++turn) std::swap(cos, sin), cos = 0 - cos;
}

struct Rotation {
    int axis, source, slot;
    Quaternion<double> gate;  // if the source is SAMPLE, this holds only the axis
};

// A factor of a step's gate: one rotation by each sample's own angle, or a product of rotations that all samples share.
struct Piece {
    int slot;                // the index of the sample's angle, or negative if shared
    Quaternion<float> gate;  // the shared gate, or the axis of the sample's rotation
    int first_rotation, end_rotation;
};

// Where the vectors of a stage's blocks lie in a ket.
struct Places {
    Walk vectors;
    std::uint32_t lanes[W], blocks[MAX_QUBITS];
    Index block_count = 1;
    bool whole = true;  // whether each vector's amplitudes are contiguous, in some order

    Places() = default;
    Places(const std::uint32_t* basis, int lane_bits, int block_bits, int count) {
        lanes[0] = 0;
        for (int lane = 1; lane < 1 << lane_bits; ++lane)
            lanes[lane] = lanes[lane & (lane - 1)] ^ basis[__builtin_ctz(lane)], whole &= lanes[lane] == unsigned(lane);
        for (int bit = lane_bits; bit < count; ++bit) {
            if (bit < block_bits) vectors.add(basis[bit]);
            else blocks[bit - block_bits] = basis[bit], block_count *= 2;
        }
    }

    std::uint32_t of_block(Index block) const {
        std::uint32_t place = 0;
        for (; block; block &= block - 1) place ^= blocks[__builtin_ctzll(block)];
        return place;
    }
};

struct Stage {
    int first_step, end_step;
    std::uint32_t live;  // how many vectors of a block may be nonzero before the stage
    Places places;
};

class Schedule {
  public:
    int lane_bits;       // zero if the lanes hold samples
    std::uint32_t size;  // the number of vectors in a block
    float phase[2];
    Places start_places;
    std::vector<Stage> stages;
    std::vector<Step> steps;
    std::vector<Piece> pieces;

    Schedule(const char* table, int lane_bits, const float* shared)
        : lane_bits(lane_bits), table_(table), shared_(shared) {
        double cos, sin;
        eighth_of_pi(next(), cos, sin), phase[0] = float(cos), phase[1] = float(sin);
        block_bits_ = next(), size = 1u << (block_bits_ - lane_bits);
        start_places = read_places();
        for (int count = next(); count > 0; --count) {
            Stage stage;
            stage.live = 1u << (next() - lane_bits), stage.places = read_places();
            stage.first_step = int(steps.size()), stage.end_step = stage.first_step + next();
            for (int step = stage.first_step; step < stage.end_step; ++step) read_step();
            stages.push_back(stage);
        }
    }

    // Adds to the gradients of a shared piece's angles, given the torque after the piece.
    void pull_back(const Piece& piece, Torque<double> torque, double* gradient) const {
        for (int index = piece.end_rotation; index-- > piece.first_rotation;) {
            const Rotation& rotation = rotations_[index];
            const double along[] = {torque.x, torque.y, torque.z};
            if (rotation.source == SHARED) gradient[rotation.slot] += along[rotation.axis] / 2;
            torque = before(rotation.gate, torque);
        }
    }

  private:
    int next() {
        int number = 0;
        while (*table_ != ' ') number = 10 * number + (*table_++ - '0');
        return ++table_, number;
    }

    Places read_places() {
        std::uint32_t basis[MAX_QUBITS] = {};
        const int count = next();
        for (int bit = 0; bit < count; ++bit) basis[bit] = next();
        return Places(basis, lane_bits, block_bits_, count);
    }

    void read_step() {
        Step& step = steps.emplace_back();
        step.kind = GateKind(next());
        const std::uint32_t flip = next(), value = next(), control = next(), low = (1 << lane_bits) - 1;
        step.flip = flip >> lane_bits, step.value = value >> lane_bits, step.control = control >> lane_bits;
        step.controlled = control, step.lane_flip = flip & low;
        for (int lane = 0; lane < W; ++lane) {
            step.sign[lane] = parity(lane & low & value) ? -1 : 1;
            step.enabled[lane] = float(parity(lane & low & control));
        }
        const int live = next() - lane_bits;
        for (int bit = 0; bit < live; ++bit)
            if (step.flip >> bit != 1) step.walk.add(step.position(1u << bit));
        step.first_piece = int(pieces.size());
        read_pieces();
        step.end_piece = int(pieces.size());
    }

    // Shared rotations are multiplied in double precision, and rounded once.
    void read_pieces() {
        bool joins = false;
        Quaternion<double> product = {};
        for (int count = next(); count > 0; --count) {
            const int axis = next(), source = next(), slot = next(), index = int(rotations_.size());
            double cos = 0, sin = 1;
            if (source == FIXED) eighth_of_pi(slot, cos, sin);
            if (source == SHARED) cos = std::cos(shared_[slot] / 2.0), sin = std::sin(shared_[slot] / 2.0);
            const Quaternion<double> gate = {cos, axis == 0 ? sin : 0, axis == 1 ? sin : 0, axis == 2 ? sin : 0};
            rotations_.push_back({axis, source, slot, gate});
            if (joins && source != SAMPLE) product = after(gate, product);
            else product = gate, pieces.push_back({source == SAMPLE ? slot : -1, {}, index, index});
            pieces.back().gate = {float(product.w), float(product.x), float(product.y), float(product.z)};
            ++pieces.back().end_rotation, joins = source != SAMPLE;
        }
    }

    const char* table_;
    const float* shared_;
    int block_bits_;
    std::vector<Rotation> rotations_;
};
