// How each type of weights is unpacked. This is all that a product knows about a type.
//
// unpack() takes one block of a panel. `words` are its CODE_BYTES from CODES_AT on, as load_codes() left them, and it
// reads the scales from `rows`. It calls sink.run(codes) for each run, where codes(step) gives a vector of codes, and
// sink.scale(scale, offset) after each group of runs. A weight is (code - ZERO) * scale - offset.
//
// Loops have opaque() ends where GCC would unroll them whatever it is told, and take several times as long to compile.
// Pointers are opaque() where it would keep words in registers for the next run, and spill the sums instead.
#pragma once

#include "ggml-dspark-blocks.h"
#include "lanes.h"

namespace dspark::lanes {

struct usual_type {
    static constexpr int  BLOCK_VALUES = 256;
    static constexpr int  CODES_AT     = 0;
    static constexpr int  GROUP_RUNS   = 1;  // runs that share a scale
    static constexpr int  ZERO         = 0;
    static constexpr bool HAS_OFFSET   = true;
    static constexpr bool HALF_RUNS    = false;  // the only call is sink.half_runs(codes, first_scale, second_scale)
};

DSPARK_INLINE ints nibbles(ints v, int high) {
    return high ? high_nibbles(v) : bits_of(v, 0, 4);
}

// The usual run in 16 bytes: its first half in the low nibbles, and its second in the high ones.
DSPARK_INLINE ints nibble_step(const ints * words, int step) {
    return nibbles(words[step % 4], step / 4);
}

DSPARK_INLINE floats low_byte(ints v) {
    return to_floats(bit_and(v, splat32(255)));
}

DSPARK_INLINE floats high_halves(ints v) {
    return low_halves(shift_right(v, 16));
}

// W4 and W6. A run is what 16 adjacent bytes hold: 8 columns from each quarter of a group.
template <int CODE_BITS> struct grouped : usual_type {
    static constexpr int BITS = CODE_BITS, CODE_BYTES = 32 * BITS, GROUP_RUNS = DSPARK_GROUP / RUN;
    static constexpr int BLOCK_BYTES = BITS == 4 ? sizeof(dspark_block_w4) : sizeof(dspark_block_w6);

    template <typename Sink> static DSPARK_INLINE void unpack(const panel & rows, const ints * words, Sink & sink) {
        ints tail[4];
        load_panel(rows.after(BLOCK_BYTES - 16), tail);
        ints scales = shift_right(tail[2], 16), zeros = shift_right(tail[3], 16);
        for (int group = 0; group < opaque(2); ++group, words += 4) {
            DSPARK_UNROLL
            for (int run = 0; run < GROUP_RUNS; ++run) {
                sink.run([&](int step) {
                    const ints low = nibble_step(words + 8 * run, step);
                    if constexpr (BITS == 6) {
                        return bit_or(low,
                                      bits_of(words[32 + run / 2 * 8 + step % 4], run % 2 * 4 + step / 4 * 2, 2, 4));
                    } else {
                        return low;
                    }
                });
            }
            const floats scale = low_halves(scales);
            sink.scale(scale, mul(scale, low_byte(zeros)));
            scales = tail[3];
            zeros  = shift_right(zeros, 8);
        }
    }
};

// Q4_0 to Q8_0: an F16 scale, for Q4_1 and Q5_1 an F16 minimum, for 5 bits the 32 high ones, then the codes.
template <int CODE_BITS, bool HAS_MINIMUM = false> struct single_run : usual_type {
    static constexpr int  BITS = CODE_BITS, BLOCK_VALUES = RUN, SCALE_BYTES = HAS_MINIMUM ? 4 : 2;
    static constexpr int  BLOCK_BYTES = SCALE_BYTES + 4 * BITS;
    static constexpr int  CODE_BYTES = BITS == 8 ? 32 : 16, CODES_AT = BLOCK_BYTES - CODE_BYTES;
    static constexpr int  ZERO       = HAS_MINIMUM || (BITS == 8 && SIGNED_BYTES) ? 0 : 1 << (BITS - 1);
    static constexpr bool HAS_OFFSET = HAS_MINIMUM;

    template <typename Sink> static DSPARK_INLINE void unpack(const panel & rows, const ints * words, Sink & sink) {
        ints head[4];
        load_panel(rows, head);
        const auto fifth_bits = [&](int step) {
            const int  first = 8 * SCALE_BYTES + 4 * step;
            const ints four  = bit_and(shift_right(head[first / 32], first % 32), splat32(15));
            return bit_and(mul32(four, splat32(0x02040810)), splat8(0x10));  // one to each byte
        };
        sink.run([&](int step) {
            if constexpr (BITS == 8) {
                return ZERO == 0 ? words[step] : bit_xor(words[step], splat8(-128));
            } else {
                const ints low = nibble_step(words, step);
                return BITS == 4 ? low : bit_or(low, as_codes(fifth_bits, step));
            }
        });
        sink.scale(low_halves(head[0]), HAS_MINIMUM ? sub(splat(0.0f), high_halves(head[0])) : splat(0.0f));
    }
};

// Q4_K and Q5_K: F16 units for the scales and the offsets, 8 of each in 6 bits, for Q5_K the high bits, then two runs
// in every 32 bytes.
template <int CODE_BITS> struct k_with_offsets : usual_type {
    static constexpr int BITS = CODE_BITS, CODES_AT = 16, CODE_BYTES = 32 * BITS, BLOCK_BYTES = CODES_AT + CODE_BYTES;

    template <typename Sink> static DSPARK_INLINE void unpack(const panel & rows, const ints * words, Sink & sink) {
        ints head[4];
        load_panel(rows, head);
        const floats scale_unit = low_halves(head[0]), offset_unit = high_halves(head[0]);

        ints         scales = bits_of(head[1], 0, 6), offsets = bits_of(head[2], 0, 6);
        const ints * low = words + (BITS == 5 ? 8 : 0);
        for (int pair = 0; pair < opaque(4); ++pair, low += 8) {
            if (pair == 2) {
                scales  = bit_or(nibbles(head[3], 0), bits_of(head[1], 6, 2, 4));
                offsets = bit_or(nibbles(head[3], 1), bits_of(head[2], 6, 2, 4));
            }
            DSPARK_UNROLL
            for (int run = 0; run < 2; ++run) {
                low   = opaque(low);
                words = opaque(words);
                sink.run([&](int step) {
                    const ints code = nibbles(low[step], run);
                    return BITS == 4 ? code : bit_or(code, bits_of(shift_right(words[step], 2 * pair + run), 0, 1, 4));
                });
                sink.scale(mul(scale_unit, low_byte(scales)), mul(offset_unit, low_byte(offsets)));
                scales  = shift_right(scales, 8);
                offsets = shift_right(offsets, 8);
            }
        }
    }
};

// Q6_K: 128 bytes of low bits, 64 of high bits, a signed scale for every 16 weights, and their F16 unit.
struct q6_k : usual_type {
    static constexpr int  BITS = 6, CODE_BYTES = 192, BLOCK_BYTES = 210, ZERO = 32;
    static constexpr bool HAS_OFFSET = false, HALF_RUNS = true;

    template <typename Sink> static DSPARK_INLINE void unpack(const panel & rows, const ints * words, Sink & sink) {
        ints scales[4];
        load_panel(rows.after(BLOCK_BYTES - 16), scales);
        const floats unit = high_halves(scales[3]);
        load_panel(rows.after(CODE_BYTES), scales);
        const ints *low = words, *high = words + 32;
        for (int half = 0; half < opaque(2); ++half, low += 16, high += 8) {
            DSPARK_UNROLL
            for (int run = 0; run < 4; ++run) {
                low              = opaque(low);
                high             = opaque(high);
                const auto codes = [&](int step) {
                    return bit_or(nibbles(low[run % 2 * 8 + step], run / 2), bits_of(high[step], 2 * run, 2, 4));
                };
                const auto scale = [&](int i) {
                    const ints unsigned_scales = bit_xor(scales[run / 2], splat8(-128));
                    return mul(unit, sub(low_byte(shift_right(unsigned_scales, run % 2 * 16 + 8 * i)), splat(128.0f)));
                };
                sink.half_runs(codes, scale(0), scale(1));
            }
            scales[0] = scales[2];
            scales[1] = scales[3];
        }
    }
};

// The IQ4 types, whose codes are indices into a table of levels.
struct iq4 : usual_type {
    static constexpr int  BITS       = 8;
    static constexpr bool HAS_OFFSET = !SIGNED_BYTES;  // and not ZERO, so that their inputs are those of the K types

    static constexpr int8_t LEVELS[16] = { -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 };

    template <typename Sink> static DSPARK_INLINE void unpack_run(const ints * words, floats scale, Sink & sink) {
        sink.run([&](int step) { return look_up(LEVELS, nibble_step(words, step)); });
        sink.scale(scale, mul(scale, splat(128.0f)));
    }
};

// An F16 scale, then the codes.
struct iq4_nl : iq4 {
    static constexpr int BLOCK_VALUES = RUN, CODES_AT = 2, CODE_BYTES = 16, BLOCK_BYTES = CODES_AT + CODE_BYTES;

    template <typename Sink> static DSPARK_INLINE void unpack(const panel & rows, const ints * words, Sink & sink) {
        ints head[4];
        load_panel(rows, head);
        unpack_run(words, low_halves(head[0]), sink);
    }
};

// An F16 unit, the high 2 bits of 8 scales, their low 4 bits, then the codes.
struct iq4_xs : iq4 {
    static constexpr int CODES_AT = 8, CODE_BYTES = 128, BLOCK_BYTES = CODES_AT + CODE_BYTES;

    template <typename Sink> static DSPARK_INLINE void unpack(const panel & rows, const ints * words, Sink & sink) {
        ints head[4];
        load_panel(rows, head);
        const floats unit = low_halves(head[0]);

        ints low = head[1], high = shift_right(head[0], 12);
        for (int run = 0; run < opaque(8); ++run, words += 4) {
            const ints biased = bit_or(bit_and(low, splat32(0x0f)), bit_and(high, splat32(0x30)));
            unpack_run(words, mul(unit, sub(to_floats(biased), splat(32.0f))), sink);
            low  = shift_right(low, 4);
            high = shift_right(high, 2);
        }
    }
};

}  // namespace dspark::lanes
