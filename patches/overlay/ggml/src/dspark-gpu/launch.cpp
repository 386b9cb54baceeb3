#include "launch.h"

#include "ggml-dspark-chain.h"
#include "ggml-impl.h"

#include <algorithm>
#include <initializer_list>

namespace dspark_gpu {

namespace {

// Up to here a token's results do not depend on its batch. That covers two requests with a full draft each.
constexpr int64_t SMALL_BATCH = 2 * MAX_COUNT;

// From here on, stock's products are worth a copy of the weights: they use matrix cores, and are tuned for each vendor.
constexpr int64_t PROMPT_BATCH = 64;

constexpr size_t PADDING_LANES = 16;  // CUDA's products may read 512 weights past a matrix

constexpr uint SLAB_ROWS = 256;  // keeps the start of every part of a matrix aligned

uint groups(int64_t items, uint per_group) {
    return (items + per_group - 1) / per_group;
}

launch launch_of(kernel name, uint x, uint y = 1, uint z = 1) {
    launch job = {};
    job.name   = name;
    job.count  = 1;
    job.grid   = { x, y, z };
    return job;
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

// Stock kernels bind each tensor whole.
bool has_no_stock_kernel(const ggml_tensor * node, const limits & device) {
    const uint format = format_of(node->src[0]);
    return format <= FORMAT_W6 ||
           (format < N_FORMATS && std::max(ggml_nbytes(node->src[0]), ggml_nbytes(node)) > device.range);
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

// How many tokens' outputs one binding holds. llama.cpp asks for 512 tokens' logits before it gives a device the head.
int64_t tokens_per_part(const ggml_tensor * node, const limits & device) {
    return ggml_nbytes(node) <= device.range ? ggml_nrows(node) :
                                               device.range / node->nb[1] / MATMUL_TILE * MATMUL_TILE;
}

// Stock types are taken for small batches, where stock kernels would round differently for each size.
bool takes_product(const ggml_tensor * node, const limits & device) {
    const ggml_tensor *weights = node->src[0], *values = node->src[1];
    const int64_t      most = has_no_stock_kernel(node, device) ? MAX_GROUPS : SMALL_BATCH;
    return format_of(weights) < N_FORMATS && is_matrix(weights, device) && ggml_nrows(values) <= most &&
           (ggml_nrows(values) <= SMALL_BATCH || weights->ne[0] % (MATMUL_DEPTH * LANE_VALUES) == 0) &&
           is_dense(values, GGML_TYPE_F32, device) && ggml_is_contiguous(node) &&
           (ggml_is_empty(node) || tokens_per_part(node, device) > 0);
}

size_t copy_bytes(const ggml_tensor * weights) {
    return (ggml_nelements(weights) / LANE_VALUES + PADDING_LANES) * Q8_0_WORDS * 2;
}

plan plan_copy(const ggml_tensor * weights) {
    const int64_t n_lanes = ggml_nelements(weights) / LANE_VALUES;

    launch job    = launch_of(kernel::expand, groups(n_lanes + PADDING_LANES, LANE_THREADS));
    job.format    = format_of(weights);
    job.buffers   = { whole(weights), {} };
    job.arguments = words(n_lanes, copy_bytes(weights) / 16);
    return { copy_bytes(weights), job, {}, true };
}

const ggml_tensor * other_operand(const ggml_tensor * node, const ggml_tensor * next) {
    return next->src[next->src[0] == node];
}

size_t rounded_bytes(int64_t n_values) {
    return n_values / LANE_VALUES * LANE_VECTORS * 16;
}

// `operands` and `outputs` are unused where the source has none.
plan plan_rounding(uint source, const ggml_tensor * values, const ggml_tensor * operands, const ggml_tensor * outputs) {
    const uint n_lanes = values->ne[0] / LANE_VALUES;
    const bool is_norm = source == SOURCE_NORM || source == SOURCE_WEIGHTED_NORM;

    launch job    = launch_of(kernel::quantize, is_norm ? 1 : groups(n_lanes, QUANTIZE_LANES), ggml_nrows(values));
    job.format    = source;
    job.buffers   = { whole(values), {}, whole(operands), whole(outputs) };
    job.arguments = words(n_lanes);
    return { rounded_bytes(ggml_nelements(values)), job, {}, false, outputs };
}

// Whether a norm or a SwiGLU is likely to feed `matvec`. Those of single heads work on views, and are left to stock.
bool is_small_input(const ggml_tensor * tensor, const limits & device) {
    return is_dense(tensor, GGML_TYPE_F32, device) && !tensor->view_src && tensor->ne[0] % LANE_VALUES == 0 &&
           ggml_nrows(tensor) <= SMALL_BATCH;
}

bool takes_swiglu(const ggml_tensor * node, const limits & device) {
    return ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU && ggml_get_op_params_i32(node, /*swapped*/ 1) == 0 &&
           node->src[1] && is_small_input(node->src[0], device) && is_small_input(node->src[1], device);
}

plan plan_norm(const ggml_tensor * node, const ggml_tensor * next) {
    plan result = next ? plan_rounding(SOURCE_WEIGHTED_NORM, node->src[0], other_operand(node, next), next) :
                         plan_rounding(SOURCE_NORM, node->src[0], node->src[0], node);
    result.first.arguments[1] = node->op_params[0];  // the bits of epsilon
    return result;
}

// Attention rounds its result with a token's heads side by side.
const ggml_tensor * origin_of(const ggml_tensor * values) {
    const ggml_tensor * heads = values->src[0];
    if (values->op == GGML_OP_RESHAPE && heads->op == GGML_OP_FLASH_ATTN_EXT) {
        return values->ne[0] == heads->ne[0] * heads->ne[1] ? heads : values;
    }
    return values->op == GGML_OP_FLASH_ATTN_EXT ? nullptr : values;
}

plan plan_product(const ggml_tensor * node, const ggml_tensor * next, const limits & device) {
    const ggml_tensor *weights = node->src[0], *values = node->src[1];
    const int64_t      n_tokens    = ggml_nrows(values);
    const uint         n_lanes     = weights->ne[0] / LANE_VALUES;
    const size_t       token_bytes = rounded_bytes(weights->ne[0]);

    const bool   is_small     = n_tokens <= SMALL_BATCH;
    const kernel name         = is_small ? kernel::matvec : kernel::matmul;
    const uint   count        = is_small ? groups(n_tokens, groups(n_tokens, MAX_COUNT)) : 1;
    const uint   group_tokens = is_small ? count : MATMUL_TILE;
    const uint   group_rows   = is_small ? MATVEC_ROWS : MATMUL_TILE;

    plan result    = plan_rounding(SOURCE_GIVEN, values, values, values);
    result.rounded = origin_of(values);

    for (int64_t first = 0; first < n_tokens; first += tokens_per_part(node, device)) {
        const int64_t n_own    = std::min(n_tokens - first, tokens_per_part(node, device));
        const region  inputs   = { nullptr, first * token_bytes };
        const region  outputs  = { next ? next : node, first * node->nb[1], n_own * node->nb[1] };
        const region  residual = next ? whole(other_operand(node, next)) : outputs;

        for_slabs(weights, device, [&](region slab, int64_t first_row, int64_t n_rows) {
            launch & job =
                result.rest.emplace_back(launch_of(name, groups(n_own, group_tokens), groups(n_rows, group_rows)));
            job.format    = format_of(weights);
            job.count     = count;
            job.buffers   = { slab, inputs, outputs, residual };
            job.arguments = words(n_lanes, n_rows, n_own, weights->nb[1] / 2, first_row, node->ne[0], next != nullptr);
        });
    }
    return result;
}

bool takes_rows(const ggml_tensor * node, const limits & device) {
    return has_no_stock_kernel(node, device) && is_matrix(node->src[0], device) &&
           is_dense(node, GGML_TYPE_F32, device) &&
           (node->op == GGML_OP_CPY || is_dense(node->src[1], GGML_TYPE_I32, device));
}

plan plan_rows(const ggml_tensor * node, const limits & device) {
    const ggml_tensor * weights   = node->src[0];
    const bool          has_ids   = node->op == GGML_OP_GET_ROWS;
    const uint          n_lanes   = weights->ne[0] / LANE_VALUES;
    const uint          n_outputs = ggml_nelements(node) / weights->ne[0];
    const uint          n_groups  = groups(int64_t(n_outputs) * n_lanes, LANE_THREADS);

    plan result;
    for_slabs(weights, device, [&](region slab, int64_t first_row, int64_t n_rows) {
        launch & job = result.rest.emplace_back(
            launch_of(kernel::rows, std::min(n_groups, MAX_GROUPS), groups(n_groups, MAX_GROUPS)));
        job.format    = format_of(weights);
        job.buffers   = { slab, has_ids ? whole(node->src[1]) : slab, whole(node) };
        job.arguments = words(n_lanes, n_rows, n_outputs, weights->nb[1] / 2, first_row, has_ids);
    });
    return result;
}

// In the scratch memory, the partial results come after the rounded ones.
size_t partial_offset(const ggml_tensor * node, const limits & device) {
    return GGML_PAD(rounded_bytes(ggml_nelements(node)), device.alignment);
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
    const bool has_cache = k->type == v->type && ggml_are_same_shape(k, v) && ggml_are_same_stride(k, v) &&
                           (k->type == GGML_TYPE_Q8_0 ||
                            (k->type == GGML_TYPE_F16 && (k->nb[1] | k->nb[2] | k->nb[3]) % 16 == 0));
    const bool has_types =
        q->type == GGML_TYPE_F32 && mask->type == GGML_TYPE_F16 && is_dense(node, GGML_TYPE_F32, device);
    const bool has_shape =
        k->ne[0] <= SPAN_KEYS && k->ne[0] % 8 == 0 && k->ne[3] == q->ne[3] && mask->ne[2] == 1 && mask->ne[3] == q->ne[3];
    return has_cache && has_types && has_shape && q->ne[1] * q->ne[3] <= SMALL_BATCH &&
           can_bind({ q, k, v, mask }, device) && partial_bytes(node) <= device.range &&
           device.shared >= limits().shared;
}

plan plan_attention(const ggml_tensor * node, const limits & device) {
    const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const uint         n_heads   = q->ne[2];
    const uint         n_sharing = n_heads / k->ne[2];
    const uint         n_queries = q->ne[1] * n_sharing;
    const uint         n_spans   = groups(k->ne[1], SPAN_KEYS);
    const uint         n_groups  = groups(n_queries, ATTEND_TEAMS * MAX_COUNT);
    const region       partials  = { nullptr, partial_offset(node, device) };

    launch attend    = launch_of(kernel::attend, q->ne[3] * n_groups, k->ne[2], n_spans);
    attend.format    = k->type == GGML_TYPE_F16 ? FORMAT_F16 : FORMAT_Q8_0;
    attend.count     = groups(n_queries, n_groups * ATTEND_TEAMS);
    attend.buffers   = { whole(q), whole(k), whole(v), whole(mask), partials };
    attend.arguments = words(k->ne[0], n_heads, n_spans, k->ne[1], q->ne[1], /*the scale's bits*/ node->op_params[0],
                             q->nb[1] / 4, q->nb[2] / 4, q->nb[3] / 4, k->nb[1] / 2, k->nb[2] / 2, k->nb[3] / 2,
                             mask->nb[1] / 2, mask->nb[3] / 2, n_sharing, n_groups);

    launch merge    = launch_of(kernel::merge, q->ne[1] * q->ne[3], n_heads);
    merge.buffers   = { partials, {}, whole(node) };
    merge.arguments = attend.arguments;
    return { partials.offset + partial_bytes(node), attend, { merge }, false, k->ne[0] % LANE_VALUES ? nullptr : node };
}

plan plan_chain(const ggml_tensor * node) {
    const ggml_dspark_link link   = ggml_dspark_link_of(node);
    const ggml_tensor *    logits = node->src[0];
    const uint             n_seqs = logits->ne[1] / link.n_rows;

    launch job    = link.kind == GGML_DSPARK_PICK ? launch_of(kernel::pick, n_seqs) :
                                                    launch_of(kernel::candidates, link.n_rows, n_seqs);
    job.arguments = words(logits->ne[0], link.n_rows, n_seqs, link.row, node->ne[0], link.rank, link.has_confidence);
    for (int i = 0; node->src[i]; ++i) {
        job.buffers.push_back(whole(node->src[i]));
    }
    job.buffers.push_back(whole(node));
    return { 0, {}, { job } };
}

}  // namespace

bool takes(const ggml_tensor * node, const limits & device) {
    switch (node->op) {
        case GGML_OP_MUL_MAT:
            return takes_product(node, device);
        case GGML_OP_GET_ROWS:
        case GGML_OP_CPY:
            return takes_rows(node, device);
        case GGML_OP_RMS_NORM:
            return is_small_input(node->src[0], device);
        case GGML_OP_GLU:
            return takes_swiglu(node, device);
        case GGML_OP_FLASH_ATTN_EXT:
            return takes_attention(node, device);
        case GGML_OP_CUSTOM:
            return ggml_dspark_link_of(node).kind == GGML_DSPARK_CANDIDATES ||
                   ggml_dspark_link_of(node).kind == GGML_DSPARK_PICK;
        default:
            return false;
    }
}

bool is_for_stock(const ggml_tensor * node, const limits & device) {
    const ggml_tensor *weights = node->src[0], *values = node->src[1];
    return format_of(weights) <= FORMAT_W6 && ggml_is_matrix(values) && values->ne[1] >= PROMPT_BATCH &&
           copy_bytes(weights) <= std::min(device.copy, device.range) && ggml_nbytes(node) <= device.range;
}

bool can_fuse(const ggml_tensor * node, const ggml_tensor * next, const limits & device) {
    const bool is_residual = node->op == GGML_OP_MUL_MAT && next->op == GGML_OP_ADD;
    const bool is_weights  = node->op == GGML_OP_RMS_NORM && next->op == GGML_OP_MUL;
    if (!(is_residual || is_weights) || (next->src[0] == node) == (next->src[1] == node)) {
        return false;
    }
    const ggml_tensor * operand = other_operand(node, next);
    return ggml_nrows(node) <= SMALL_BATCH && ggml_are_same_shape(node, next) &&
           (is_residual ? ggml_are_same_shape(node, operand) : ggml_is_vector(operand) && operand->ne[0] == node->ne[0]) &&
           is_dense(operand, GGML_TYPE_F32, device) && is_dense(next, GGML_TYPE_F32, device);
}

plan plan_for(const ggml_tensor * node, const ggml_tensor * next, const limits & device) {
    switch (node->op) {
        case GGML_OP_MUL_MAT:
            return is_for_stock(node, device) ? plan_copy(node->src[0]) : plan_product(node, next, device);
        case GGML_OP_RMS_NORM:
            return plan_norm(node, next);
        case GGML_OP_GLU:
            return plan_rounding(SOURCE_SWIGLU, node->src[0], node->src[1], node);
        case GGML_OP_FLASH_ATTN_EXT:
            return plan_attention(node, device);
        case GGML_OP_CUSTOM:
            return plan_chain(node);
        default:
            return plan_rows(node, device);
    }
}

stock_product::stock_product(const ggml_tensor * original, void * data) : weights(*original->src[0]), node(*original) {
    weights.type      = GGML_TYPE_Q8_0;
    weights.data      = data;
    weights.view_src  = nullptr;
    weights.view_offs = 0;
    weights.nb[0]     = ggml_type_size(weights.type);
    weights.nb[1]     = ggml_row_size(weights.type, weights.ne[0]);
    weights.nb[2] = weights.nb[3] = weights.nb[1] * weights.ne[1];

    node.src[0] = &weights;
}

}  // namespace dspark_gpu
