// Maps ggml's matrix products onto the kernels, and shares the work among the threads.
//
// Each phase costs time to hand out, and more the more cores there are. So products that share an input run as one
// fusion with the norm before them and the sum or activation after them. The results are the same bits.
#include "nodes.h"
#include "ops.h"
#include "vec.h"

#include <algorithm>

namespace dspark {

namespace {

constexpr int MAX_PRODUCTS = 3;  // Q, K and V

// A task that can be taken over needs scratch for all its outputs. In a longer batch, stalls are rare beside the work.
constexpr int64_t TAKEOVER_TOKENS = 128;
constexpr int64_t MOST_BANDS = 32;  // in such a task, which also bounds what a thread that loses its core has wasted

constexpr int64_t LEAST_INPUTS = 4096;  // values that a task rounds

struct fusion {
    ggml_tensor * norm                   = nullptr;  // an RMS norm, which the products' input scales
    ggml_tensor * products[MAX_PRODUCTS] = {};
    int           n_products             = 0;
    ggml_tensor * combined               = nullptr;  // one product plus a residual, or the SwiGLU of two
    weight_type   types[MAX_PRODUCTS]    = {};

    ggml_tensor * inputs() const { return products[0]->src[1]; }
};

float * floats_of(const ggml_tensor * t) {
    return static_cast<float *>(t->data);
}

bool is_dense_like(const ggml_tensor * t, const ggml_tensor * other) {
    return t && t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && ggml_are_same_shape(t, other);
}

// True for the norm and scaling that ggml itself fuses, over a matrix.
bool is_scaled_norm(const ggml_cgraph * graph, int index) {
    const ggml_op ops[] = { GGML_OP_RMS_NORM, GGML_OP_MUL };
    if (graph->nodes[index]->op != GGML_OP_RMS_NORM || !ggml_can_fuse(graph, index, ops, 2)) {
        return false;
    }
    const ggml_tensor *norm = graph->nodes[index], *scaled = graph->nodes[index + 1], *scales = scaled->src[1];
    return ggml_is_matrix(norm) && is_dense_like(norm->src[0], norm) && scaled->src[0] == norm &&
           scales->type == GGML_TYPE_F32 && scales->ne[0] == norm->ne[0] && ggml_is_contiguous(scales);
}

bool combines(const ggml_tensor * node, const fusion & c) {
    const ggml_tensor *a = node->src[0], *b = node->src[1], *first = c.products[0], *second = c.products[1];
    if (!is_dense_like(node, first) || !is_dense_like(a, first) || !is_dense_like(b, first)) {
        return false;
    }
    if (c.n_products == 1) {
        // the other term must be complete already, which a view of the product is not
        return node->op == GGML_OP_ADD && (a == first || b == first) && a->view_src != first && b->view_src != first;
    }
    return c.n_products == 2 && node->op == GGML_OP_GLU && ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU &&
           ((a == first && b == second) || (a == second && b == first));
}

bool find_fusion(node_cursor & nodes, fusion & c) {
    const ggml_tensor * inputs = nullptr;
    if (nodes.peek() && is_scaled_norm(nodes.graph, nodes.next_index())) {
        c.norm = nodes.take();
        inputs = nodes.take();
    }
    for (ggml_tensor * node; c.n_products < MAX_PRODUCTS && (node = nodes.peek());) {
        const auto type = product_type(node);
        if (!type || (inputs && node->src[1] != inputs) ||
            (c.n_products > 0 && input_form(*type) != input_form(c.types[0]))) {
            break;
        }
        c.types[c.n_products]      = *type;
        inputs                     = node->src[1];
        c.products[c.n_products++] = nodes.take();
    }
    if (c.n_products > 0 && nodes.peek() && combines(nodes.peek(), c)) {
        c.combined = nodes.take();
    }
    return c.n_products > 1 || (c.n_products == 1 && (c.norm || c.combined));
}

product product_of(const node_worker & w, const fusion & c, int index) {
    const ggml_tensor * weights = c.products[index]->src[0];
    return { c.types[index], static_cast<const char *>(weights->data),
             weights->nb[1], weights->ne[1],
             weights->ne[0], ggml_nrows(c.inputs()),
             w.shared,       floats_of(c.products[index]) };
}

void round_inputs(node_worker & w, const fusion & c) {
    const product p      = product_of(w, c, 0);
    ggml_tensor * inputs = c.inputs();
    const auto    row    = [&](int64_t token) {
        const int64_t plane = token / inputs->ne[1];
        return reinterpret_cast<const float *>(
            static_cast<const char *>(inputs->data) + token % inputs->ne[1] * inputs->nb[1] +
            plane % inputs->ne[2] * inputs->nb[2] + plane / inputs->ne[2] * inputs->nb[3]);
    };

    w.share(p.n_tokens, { ceil_div(LEAST_INPUTS, p.width), p.n_tokens }, [&](int64_t begin, int64_t end) {
        for (int64_t token = begin; token < end; ++token) {
            if (c.norm) {
                const ggml_compute_params one_row = w.params_for(token, p.n_tokens);
                ggml_compute_forward_rms_norm_mul_fused(&one_row, c.norm, inputs);
            }
            quantize_inputs(p, token, row(token), 0, p.width);
        }
    });
}

void combine_rows(const ggml_tensor * node, int64_t begin, int64_t end) {
    const auto combine = node->op == GGML_OP_ADD ? ggml_vec_add_f32 : ggml_vec_swiglu_f32;
    for (int64_t at = begin; at < ggml_nelements(node); at += node->ne[0]) {
        combine(end - begin, floats_of(node) + at, floats_of(node->src[0]) + at, floats_of(node->src[1]) + at);
    }
}

void compute_products(node_worker & w, const fusion & c) {
    round_inputs(w, c);

    // Bands are numbered through all products. Those that are combined share their numbers instead.
    int64_t first_band[MAX_PRODUCTS] = {}, n_bands = 0;
    for (int i = 0; i < c.n_products; ++i) {
        first_band[i] = c.combined ? 0 : n_bands;
        n_bands       = first_band[i] + ceil_div(c.products[i]->ne[0], BAND_ROWS);
    }

    const auto row_of = [&](int64_t band, int i) {
        return std::clamp<int64_t>((band - first_band[i]) * BAND_ROWS, 0, c.products[i]->ne[0]);
    };
    const auto combine = [&](int64_t begin, int64_t end) {
        if (c.combined) {
            combine_rows(c.combined, row_of(begin, 0), row_of(end, 0));
        }
    };

    if (w.n_threads == 1 || ggml_nrows(c.inputs()) > TAKEOVER_TOKENS) {
        w.share(n_bands, { 1, n_bands }, [&](int64_t begin, int64_t end) {
            for (int i = 0; i < c.n_products; ++i) {
                multiply_rows(product_of(w, c, i), row_of(begin, i), row_of(end, i));
            }
            combine(begin, end);
        });
        return;
    }

    // Calls use(part, outputs, stride) with each product's rows in the task, as a product that writes to the scratch.
    const auto for_parts = [&](int64_t begin, int64_t end, auto use) {
        float * own = reinterpret_cast<float *>(w.scratch);
        for (int i = 0; i < c.n_products; ++i) {
            product part = product_of(w, c, i);
            part.weights += row_of(begin, i) * part.row_bytes;
            part.n_rows  = row_of(end, i) - row_of(begin, i);
            part.outputs = own;
            if (part.n_rows > 0) {
                use(part, floats_of(c.products[i]) + row_of(begin, i), c.products[i]->ne[0]);
            }
            own += part.n_rows * part.n_tokens;
        }
    };
    // Where the weights of a task that begins at this band start. Null after the last one.
    const auto weights_at = [&](int64_t band) -> const char * {
        for (int i = 0; i < c.n_products; ++i) {
            const product whole = product_of(w, c, i);
            if (row_of(band, i) < whole.n_rows) {
                return whole.weights + row_of(band, i) * whole.row_bytes;
            }
        }
        return nullptr;
    };
    // A part that starts with cold memory loses the time of a panel or two. So each part's last panel prefetches the
    // next part, or else the task that this thread gets if no other is quicker.
    w.share_with_takeover(
        n_bands, { 1, c.combined ? MOST_BANDS / c.n_products : MOST_BANDS },
        [&](int64_t begin, int64_t end) {
            product parts[MAX_PRODUCTS];
            int     n_parts = 0;
            for_parts(begin, end, [&](const product & part, float *, int64_t) { parts[n_parts++] = part; });
            for (int i = 0; i < n_parts; ++i) {
                const int64_t last_band = (parts[i].n_rows - 1) / BAND_ROWS * BAND_ROWS;
                multiply_rows(parts[i], 0, last_band);
                const char * next = i + 1 < n_parts ? parts[i + 1].weights : weights_at(n_bands - w.n_untaken());
                multiply_rows(parts[i], last_band, parts[i].n_rows, next);
            }
        },
        [&](int64_t begin, int64_t end) {
            for_parts(begin, end, [](const product & part, float * outputs, int64_t stride) {
                for (int64_t token = 0; token < part.n_tokens; ++token) {
                    std::copy_n(part.outputs + token * part.n_rows, part.n_rows, outputs + token * stride);
                }
            });
            combine(begin, end);
        });
}

}  // namespace

std::optional<weight_type> product_type(const ggml_tensor * op) {
    if (op->op != GGML_OP_MUL_MAT) {
        return {};
    }
    const ggml_tensor * weights = op->src[0];
    const ggml_tensor * inputs  = op->src[1];

    weight_type type;
    switch (weights->type) {
            // clang-format off
        case GGML_TYPE_DSPARK_W4: type = weight_type::w4;   break;
        case GGML_TYPE_DSPARK_W6: type = weight_type::w6;   break;
        case GGML_TYPE_Q4_0:      type = weight_type::q4_0; break;
        case GGML_TYPE_Q5_0:      type = weight_type::q5_0; break;
        case GGML_TYPE_Q8_0:      type = weight_type::q8_0; break;
        case GGML_TYPE_Q4_K:      type = weight_type::q4_k; break;
        case GGML_TYPE_Q5_K:      type = weight_type::q5_k; break;
        case GGML_TYPE_Q6_K:      type = weight_type::q6_k; break;
        case GGML_TYPE_IQ4_XS:    type = weight_type::iq4_xs; break;
        case GGML_TYPE_IQ4_NL:    type = weight_type::iq4_nl; break;
        case GGML_TYPE_Q4_1:      type = weight_type::q4_1; break;
        case GGML_TYPE_Q5_1:      type = weight_type::q5_1; break;
        default:                  return {};
            // clang-format on
    }
    const bool repacked = weights->extra != nullptr;
    const bool fits     = ggml_is_matrix(weights) && weights->nb[0] == ggml_type_size(weights->type) &&
                          inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float) && ggml_is_contiguous(op);
    return has_product(type) && fits && !repacked ? std::optional(type) : std::nullopt;
}

work_bytes product_work_bytes(const ggml_tensor * op, weight_type type) {
    const int64_t n_tokens = ggml_nrows(op->src[1]);
    return { product_input_bytes(type, op->src[1]->ne[0], n_tokens),
             sizeof(float) * MOST_BANDS * BAND_ROWS * std::min(n_tokens, TAKEOVER_TOKENS) };
}

void compute_product(node_worker & w, ggml_tensor * op, weight_type type) {
    compute_products(w, { nullptr, { op }, 1, nullptr, { type } });
}

bool starts_fusion(node_cursor nodes) {
    fusion c;
    return find_fusion(nodes, c);
}

bool compute_fusion(node_worker & w, node_cursor & nodes) {
    node_cursor ahead = nodes;
    fusion      c;
    if (!find_fusion(ahead, c)) {
        return false;
    }
    compute_products(w, c);
    nodes = ahead;
    return true;
}

}  // namespace dspark
