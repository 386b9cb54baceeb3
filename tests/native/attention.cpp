// Runs attention for test_attention.py.
#include "attention/attention.h"

#include "calls.h"
#include "simd.h"

#include <cmath>

namespace {

// Segments and queries are cut as between threads, unless `segments_a_task` is 0.
std::vector<float> attend() {
    dspark::attention a = {};
    a.n_tokens          = number();
    a.n_heads           = number();
    a.head_size         = number();

    const int  segments_a_task = number();
    const auto key_type = dspark::cache_type(number()), value_type = dspark::cache_type(number());
    const auto queries = array<char>(), keys = array<char>(), values = array<char>(), mask = array<char>();
    const auto cells = array<int32_t>();

    std::vector<float> outputs(queries.size() / sizeof(float), NAN);
    a.n_cells = a.n_columns = mask.size() / 2 / a.n_tokens;
    a.queries               = queries.data();
    a.query_head_stride     = a.head_size * sizeof(float);
    a.query_token_stride = a.output_token_stride = a.n_heads * a.query_head_stride;

    a.keys        = { keys.data(), keys.size() / a.n_cells, key_type };
    a.values      = { values.data(), values.size() / a.n_cells, value_type };
    a.mask        = mask.data();
    a.mask_stride = 2 * a.n_columns;
    a.cells       = cells.empty() ? nullptr : cells.data();
    a.scale       = 1.0f / std::sqrt(float(a.head_size));
    a.outputs     = bytes(outputs);

    auto work = scratch(dspark::attention_scratch_bytes(a));
    if (segments_a_task == 0) {
        dspark::attend(a, bytes(work));
        return outputs;
    }
    std::vector<float> partials(a.n_segments() * a.segment_floats(), NAN);
    for (int first = 0; first < a.n_segments(); first += segments_a_task) {
        dspark::attend_segments(a, bytes(work), first, std::min(first + segments_a_task, a.n_segments()),
                                &partials[first * a.segment_floats()]);
    }
    dspark::merge_segments(a, partials.data(), 1, a.n_tokens * a.n_heads);
    dspark::merge_segments(a, partials.data(), 0, 1);
    return outputs;
}

// Answers with the bytes of the rows.
std::vector<float> store() {
    const int  head_size = number();
    const auto values    = array<float>();

    std::vector<unsigned char> rows(values.size() / 32 * 34);
    for (size_t first = 0; first < values.size(); first += head_size) {
        dspark::write_q8_0_head(&values[first], head_size, bytes(rows) + first / 32 * 34);
    }
    return { rows.begin(), rows.end() };
}

std::vector<float> rotate() {
    auto values = array<float>();
    dspark::hadamard(values.data(), values.size(), values.data());
    return values;
}

}  // namespace

int main() {
    answer_calls(dspark::simd::VARIANT, {
                                            { "attend", attend },
                                            { "store",  store  },
                                            { "rotate", rotate }
    });
}
