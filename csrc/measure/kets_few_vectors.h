// The Born rule for a mixture and only a few vectors. A matrix product would leave most lanes idle and pack every ket
// three times, so this takes dot products with the kets in place.
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "measure/kets.h"
#include "simd/row_sums.h"

inline bool has_few_vectors(const BornRule& born) { return 2 * born.parts * born.operators <= W && born.dim >= 2 * W; }

// For interleaved floats, Re <v|x> = v·x and Im <v|x> = (iv)·x. So line 2g holds the unit vector v_g, and line 2g + 1
// holds i v_g. For real kets, the lines hold only the real parts. A real vector has the single line g.
struct VectorLines {
    Index pitch;
    Scratch<float> memory;

    VectorLines(const BornRule& born, bool real)
        : pitch(2 * padded(born.dim) + W), memory(born.parts * born.operators * pitch) {
        for (Index g = 0; g < born.operators; ++g) {
            const float inverse = inverse_of(born.norms[g]);
            if (born.vectors.real) born.vectors(g, 0, born.dim, (*this)[g], (*this)[g]);
            for (Index i = 0; !born.vectors.real && i < born.dim; i += W) {
                const Complex v = load_complex(born.vectors.row(g) + 2 * i, born.dim - i);
                if (real) {
                    store((*this)[2 * g] + i, v.re * inverse), store((*this)[2 * g + 1] + i, -v.im * inverse);
                    continue;
                }
                store_complex((*this)[2 * g] + 2 * i, {v.re * inverse, v.im * inverse}, W);
                store_complex((*this)[2 * g + 1] + 2 * i, {-v.im * inverse, v.re * inverse}, W);
            }
        }
    }

    float* operator[](Index line) const { return memory + line * pitch; }
};

inline void few_vectors_forward(const BornRule& born, const Mixture& mixture) {
    const Index tokens = born.tokens, operators = born.operators, floats = mixture.kets.floats();
    const VectorLines lines(born, mixture.kets.real);
    const Kets kets = mixture.kets;
    const Scratch<float> squares(born.batch * tokens * operators);
    parallel_ranges(born.threads, born.batch * tokens, (1 + operators) * floats, [&](Index begin, Index end, int) {
        for (Index token = begin; token < end; ++token) {
            const float* const ket = kets.row(token);
            const float inverse =
                inverse_of(kets.norms[token] = mixture.mask && !mixture.mask[token] ? 0 : norm_of(ket, floats));
            for (Index g = 0; g < operators; ++g) {
                Complex products = {};
                const float* const line = lines[born.parts * g];
                for (Index i = 0; inverse != 0 && i < floats; i += W) {
                    const Vec unit = load(ket + i, floats - i) * inverse;
                    products.re += unit * load(line + i);
                    if (!born.vectors.real) products.im += unit * load(line + lines.pitch + i);
                }
                const float parts[] = {sum(products.re), sum(products.im)};
                squares[token * operators + g] = parts[0] * parts[0] + parts[1] * parts[1];
                for (Index part = 0; born.amplitudes && part < born.parts; ++part)
                    born.amplitudes[(born.parts * token + part) * operators + g] = parts[part];
            }
        }
    });
    for_each_state(born, tokens * (8 + operators), tokens, [&](Index state, Engine, float* coefficients) {
        mixture.weigh(state, coefficients);
        for (Index g = 0; g < operators; ++g) {
            double total = 0;
            for (Index l = 0; l < tokens; ++l) total += coefficients[l] * squares[(state * tokens + l) * operators + g];
            born.result[state * operators + g] = float(total);
        }
    });
}

inline void few_vectors_backward(const BornRule& born, const Mixture& mixture) {
    const Index tokens = born.tokens, count = born.batch * tokens, operators = born.operators,
                floats = mixture.kets.floats();
    const VectorLines lines(born, mixture.kets.real);
    const Kets kets = mixture.kets;
    const Scratch<float> coefficients(count), norm_gradients(count);
    pull_back_coefficients(born, mixture, coefficients, norm_gradients);
    if (!mixture.kets_gradient && !born.vectors_gradient) return;
    const Index bands = threads_for(born.threads, double(count) * floats * (1 + operators)),
                line_count = born.parts * operators, size = line_count * lines.pitch;
    const WorkerScratch sums(int(bands), born.vectors_gradient ? 2 * size : 0);
    parallel(born.threads, bands, [&](Index band, int) {
        RowSum of_lines(sums[int(band)], born.vectors_gradient ? size : 0);
        for (Index token = band * count / bands; token < (band + 1) * count / bands; ++token) {
            float* const gradient = mixture.kets_gradient ? mixture.kets_gradient + token * floats : nullptr;
            const float inverse = inverse_of(kets.norms[token]),
                        coefficient = coefficients[token], *const ket = kets.row(token);
            if (inverse == 0) {
                if (gradient) fill_zero(gradient, floats);
                continue;
            }
            float grads[W], along = 0;
            for (Index line = 0; line < line_count; ++line) {
                const Index g = born.vectors.real ? line : line / 2, part = line - born.parts * g;
                const float amplitude = born.amplitudes[(born.parts * token + part) * operators + g];
                grads[line] = 2 * born.upstream[token / tokens * operators + g] * amplitude;
                along += grads[line] * amplitude;
            }
            for (Index i = 0; i < floats; i += W) {
                const Vec unit = load(ket + i, floats - i) * inverse;
                if (born.vectors_gradient)
                    for (Index line = 0; line < line_count; ++line)
                        add_to(of_lines.group + line * lines.pitch + i, grads[line] * (coefficient * unit));
                if (!gradient) continue;
                Vec across = -along * unit;
                for (Index line = 0; line < line_count; ++line) across += grads[line] * load(lines[line] + i);
                store(gradient + i, across * coefficient * inverse + norm_gradients[token] * unit, floats - i);
            }
            of_lines.added();
        }
        of_lines.finish();
    });
    if (!born.vectors_gradient) return;
    for (Index g = 0; g < operators; ++g) {
        for (Index i = 0; i < born.dim; i += W) {
            Complex total = {};
            for (int band = 0; band < bands; ++band) {
                if (kets.real) {
                    const float* const own = sums[band] + born.parts * g * lines.pitch + i;
                    total.re += load(own);
                    if (!born.vectors.real) total.im -= load(own + lines.pitch);
                    continue;
                }
                const float* const own = sums[band] + 2 * g * lines.pitch + 2 * i;
                const Complex direct = load_complex(own, W), turned = load_complex(own + lines.pitch, W);
                total.re += direct.re + turned.im, total.im += direct.im - turned.re;
            }
            born.vectors.put(born.vectors_gradient, g, i, total);
        }
    }
    born.vectors.pull_back_all(1, operators, born.vectors_gradient);
}
