#include "launch.h"

#include "ggml-dspark-chain.h"
#include "ggml-impl.h"

#include <algorithm>
#include <initializer_list>

namespace dspark_gpu {

namespace {

// Up to here a token's results do not depend on its batch. That covers two requests with a full draft each.
constexpr int64_t SMALL_BATCH = 2 * MAX_COUNT;

constexpr uint SLAB_ROWS = 256;  // keeps the start of every part of a matrix aligned

uint groups(int64_t items, uint per_group) {
    return (items + per_group - 1) / per_group;
}

region whole(const ggml_tensor * tensor) {
    return { tensor, 0, ggml_nbytes(tensor) };
}

template <typename... Numbers> std::array<uint, MAX_ARGUMENTS> words(Numbers... numbers) {
    return { static_cast<uint>(numbers)... };
}

uint format_of(const ggml_tensor * weights) {
    switch (weights->type) {
        case GGML_TYPE_DSPARK_W4:
            return FORMAT_W4;
        case GGML_TYPE_DSPARK_W6:
            return FORMAT_W6;
        case GGML_TYPE_Q4_0:
            return FORMAT_Q4_0;
        case GGML_TYPE_Q5_0:
            return FORMAT_Q5_0;
        case GGML_TYPE_Q8_0:
            return FORMAT_Q8_0;
        default:
            return N_FORMATS;
    }
}

bool is_our_type(const ggml_tensor * weights) {
    return format_of(weights) <= FORMAT_W6;
}

bool can_bind(std::initializer_list<const ggml_tensor *> tensors, const limits & device) {
    return std::all_of(tensors.begin(), tensors.end(), [&](const ggml_tensor * tensor) {
        return tensor->view_offs % device.alignment == 0 && ggml_nbytes(tensor) <= device.range;
    });
}

bool is_dense(const ggml_tensor * tensor, ggml_type type, const limits & device) {
    return tensor->type == type && ggml_is_contiguous(tensor) && can_bind({ tensor }, device);
}

bool is_matrix(const ggml_tensor * weights, const limits & device) {
    return ggml_is_matrix(weights) && ggml_is_contiguous(weights) && weights->view_offs % device.alignment == 0;
}

// Calls `add(part, first_row, n_rows)` for parts of a matrix that one binding and one grid can cover.
template <typename Add> void for_slabs(const ggml_tensor * weights, const limits & device, Add add) {
    const int64_t most = std::min<size_t>(device.range / weights->nb[1], MAX_GROUPS * MATVEC_ROWS);
    const int64_t step = most / SLAB_ROWS * SLAB_ROWS;
    for (int64_t first = 0; first < weights->ne[1]; first += step) {
        const int64_t n_rows = std::min(step, weights->ne[1] - first);
        add(region{ weights, first * weights->nb[1], n_rows * weights->nb[1] }, first, n_rows);
    }
}

// Stock types are taken for small batches alone, where stock kernels would round differently for each size.
bool takes_product(const ggml_tensor * node, const limits & device) {
    const ggml_tensor *weights = node->src[0], *values = node->src[1];
    const int64_t      most = is_our_type(weights) ? MAX_GROUPS : SMALL_BATCH;
    return format_of(weights) < N_FORMATS && is_matrix(weights, device) && ggml_nrows(values) <= most &&
           is_dense(values, GGML_TYPE_F32, device) && is_dense(node, GGML_TYPE_F32, device);
}

plan plan_product(const ggml_tensor * node, const ggml_tensor * sum, const limits & device) {
    const ggml_tensor *weights = node->src[0], *values = node->src[1];
    const uint         n_lanes  = weights->ne[0] / LANE_VALUES;
    const uint         n_tokens = ggml_nrows(values);
    const bool         is_small = n_tokens <= SMALL_BATCH;
    const uint         count    = is_small ? groups(n_tokens, groups(n_tokens, MAX_COUNT)) : 1;

    plan result;
    result.scratch_bytes = size_t(n_tokens) * n_lanes * LANE_VECTORS * 16;
    result.first         = {
        kernel::quantize, 0, 1, { groups(n_lanes, LANE_THREADS), n_tokens, 1 },
           { whole(values), {} },
           words(n_lanes)
    };

    const region outputs  = whole(sum ? sum : node);
    const region residual = sum ? whole(sum->src[sum->src[0] == node]) : outputs;
    for_slabs(weights, device, [&](region slab, int64_t first_row, int64_t n_rows) {
        result.rest.push_back({
            is_small ? kernel::matvec : kernel::matmul,
            format_of(weights),
            count,
            { groups(n_tokens, is_small ? count : MATMUL_TILE), groups(n_rows, is_small ? MATVEC_ROWS : MATMUL_TILE),
              1 },
            { slab, {}, outputs, residual },
            words(n_lanes, n_rows, n_tokens, weights->nb[1] / 2, first_row, node->ne[0], sum != nullptr),
        });
    });
    return result;
}

// Stock types are taken where stock kernels cannot bind the matrix.
bool takes_rows(const ggml_tensor * node, const limits & device) {
    const ggml_tensor * weights = node->src[0];
    const bool          is_needed =
        is_our_type(weights) || (format_of(weights) < N_FORMATS && ggml_nbytes(weights) > device.range);
    return is_needed && is_matrix(weights, device) && is_dense(node, GGML_TYPE_F32, device) &&
           (node->op == GGML_OP_CPY || is_dense(node->src[1], GGML_TYPE_I32, device));
}

plan plan_rows(const ggml_tensor * node, const limits & device) {
    const ggml_tensor * weights  = node->src[0];
    const bool          has_ids  = node->op == GGML_OP_GET_ROWS;
    const uint          n_groups = groups(ggml_nelements(node) / LANE_VALUES, LANE_THREADS);

    plan result;
    for_slabs(weights, device, [&](region slab, int64_t first_row, int64_t n_rows) {
        result.rest.push_back({
            kernel::rows,
            format_of(weights),
            1,
            { std::min(n_groups, MAX_GROUPS), groups(n_groups, MAX_GROUPS), 1 },
            { slab, has_ids ? whole(node->src[1]) : slab, whole(node) },
            words(weights->ne[0] / LANE_VALUES, n_rows, ggml_nelements(node) / weights->ne[0], weights->nb[1] / 2,
                  first_row, has_ids),
        });
    });
    return result;
}

size_t partial_bytes(const ggml_tensor * node) {
    return ggml_nrows(node) * groups(node->src[1]->ne[1], SPAN_KEYS) * (PARTIAL_VALUES + node->ne[0]) * sizeof(float);
}

bool takes_attention(const ggml_tensor * node, const limits & device) {
    const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];

    const bool has_alibi_or_softcap =
        ggml_get_op_params_f32(node, 1) != 0.0f || ggml_get_op_params_f32(node, 2) != 0.0f;
    if (!mask || node->src[4] || node->src[5] || has_alibi_or_softcap) {
        return false;
    }
    const bool has_types = q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 &&
                           mask->type == GGML_TYPE_F16 && is_dense(node, GGML_TYPE_F32, device);
    const bool has_shape = ggml_are_same_shape(k, v) && ggml_are_same_stride(k, v) && k->ne[0] <= SPAN_KEYS &&
                           k->ne[0] % 8 == 0 && (k->nb[1] | k->nb[2] | k->nb[3]) % 16 == 0 &&
                           q->ne[2] / k->ne[2] <= MAX_COUNT && k->ne[3] == q->ne[3] && mask->ne[2] == 1 &&
                           mask->ne[3] == q->ne[3];
    return has_types && has_shape && q->ne[1] * q->ne[3] <= SMALL_BATCH && can_bind({ q, k, v, mask }, device) &&
           partial_bytes(node) <= device.range;
}

plan plan_attention(const ggml_tensor * node) {
    const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const uint         n_tokens = q->ne[1] * q->ne[3];
    const uint         n_heads  = q->ne[2];
    const uint         n_shared = k->ne[2];
    const uint         n_spans  = groups(k->ne[1], SPAN_KEYS);

    // the scale goes as its bits
    const auto arguments =
        words(k->ne[0], n_heads, n_spans, k->ne[1], q->ne[1], node->op_params[0], q->nb[1] / 4, q->nb[2] / 4,
              q->nb[3] / 4, k->nb[1] / 2, k->nb[2] / 2, k->nb[3] / 2, mask->nb[1] / 2, mask->nb[3] / 2);
    plan result;
    result.scratch_bytes = partial_bytes(node);
    result.first         = {
        kernel::attend,
        0,
        n_heads / n_shared,
        { n_tokens, n_shared, n_spans },
        { whole(q), whole(k), whole(v), whole(mask), {} },
        arguments
    };
    result.rest.push_back({
        kernel::merge, 0, 1, { n_tokens, n_heads, 1 },
           { {}, whole(node) },
           arguments
    });
    return result;
}

plan plan_chain(const ggml_tensor * node) {
    const ggml_dspark_link link   = ggml_dspark_link_of(node);
    const ggml_tensor *    logits = node->src[0];
    const uint             n_seqs = logits->ne[1] / link.n_rows;

    launch only = {
        kernel::candidates, 0, 1, { link.n_rows, n_seqs, 1 },
           {},
           words(logits->ne[0], link.n_rows, n_seqs)
    };
    if (link.kind == GGML_DSPARK_PICK) {
        only = {
            kernel::pick,
            0,
            1,
            { n_seqs, 1, 1 },
            {},
            words(logits->ne[0], link.n_rows, n_seqs, link.row, node->ne[0], link.rank, link.has_confidence)
        };
    }
    for (int i = 0; node->src[i]; ++i) {
        only.buffers.push_back(whole(node->src[i]));
    }
    only.buffers.push_back(whole(node));
    return { 0, {}, { only } };
}

}  // namespace

bool takes(const ggml_tensor * node, const limits & device) {
    switch (node->op) {
        case GGML_OP_MUL_MAT:
            return takes_product(node, device);
        case GGML_OP_GET_ROWS:
        case GGML_OP_CPY:
            return takes_rows(node, device);
        case GGML_OP_FLASH_ATTN_EXT:
            return takes_attention(node, device);
        case GGML_OP_CUSTOM:
            return ggml_dspark_link_of(node).kind == GGML_DSPARK_CANDIDATES ||
                   ggml_dspark_link_of(node).kind == GGML_DSPARK_PICK;
        default:
            return false;
    }
}

bool can_add(const ggml_tensor * node, const ggml_tensor * residual, const limits & device) {
    return ggml_nrows(node) <= SMALL_BATCH && residual != node && ggml_are_same_shape(node, residual) &&
           is_dense(residual, GGML_TYPE_F32, device);
}

plan plan_for(const ggml_tensor * node, const ggml_tensor * sum, const limits & device) {
    switch (node->op) {
        case GGML_OP_MUL_MAT:
            return plan_product(node, sum, device);
        case GGML_OP_FLASH_ATTN_EXT:
            return plan_attention(node);
        case GGML_OP_CUSTOM:
            return plan_chain(node);
        default:
            return plan_rows(node, device);
    }
}

}  // namespace dspark_gpu
