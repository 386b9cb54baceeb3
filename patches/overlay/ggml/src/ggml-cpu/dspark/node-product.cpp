// Maps ggml's matrix products onto the kernels, and shares the work among the threads.
//
// ggml puts a barrier after every node, which costs more the more cores there are. So products that share an input run
// as one chain with the norm before them and the sum or activation after them. The results are the same bits.
#include "nodes.h"
#include "ops.h"
#include "vec.h"

#include <algorithm>

namespace dspark {

namespace {

constexpr int MAX_PRODUCTS = 3;  // Q, K and V

struct chain {
    ggml_tensor * norm                   = nullptr;  // an RMS norm, which the products' input scales
    ggml_tensor * products[MAX_PRODUCTS] = {};
    int           n_products             = 0;
    ggml_tensor * combined               = nullptr;  // one product plus a residual, or the SwiGLU of two
    weight_type   type                   = {};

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

bool combines(const ggml_tensor * node, const chain & c) {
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

bool find_chain(node_cursor & nodes, chain & c) {
    const ggml_tensor * inputs = nullptr;
    if (nodes.peek() && is_scaled_norm(nodes.graph, nodes.next_index())) {
        c.norm = nodes.take();
        inputs = nodes.take();
    }
    for (ggml_tensor * node; c.n_products < MAX_PRODUCTS && (node = nodes.peek());) {
        const auto type = product_type(node);
        if (!type || (inputs && node->src[1] != inputs) || (c.n_products > 0 && *type != c.type)) {
            break;
        }
        c.type                     = *type;
        inputs                     = node->src[1];
        c.products[c.n_products++] = nodes.take();
    }
    if (c.n_products > 0 && nodes.peek() && combines(nodes.peek(), c)) {
        c.combined = nodes.take();
    }
    return c.n_products > 1 || (c.n_products == 1 && (c.norm || c.combined));
}

product product_of(const ggml_compute_params * params, const chain & c, int index) {
    const ggml_tensor * weights = c.products[index]->src[0];
    return { c.type,
             static_cast<const char *>(weights->data),
             weights->nb[1],
             weights->ne[1],
             weights->ne[0],
             ggml_nrows(c.inputs()),
             aligned_work(params),
             floats_of(c.products[index]) };
}

void round_inputs(const ggml_compute_params * params, const chain & c) {
    const product p      = product_of(params, c, 0);
    ggml_tensor * inputs = c.inputs();
    const auto    row    = [&](int64_t token) {
        const int64_t plane = token / inputs->ne[1];
        return reinterpret_cast<const float *>(
            static_cast<const char *>(inputs->data) + token % inputs->ne[1] * inputs->nb[1] +
            plane % inputs->ne[2] * inputs->nb[2] + plane / inputs->ne[2] * inputs->nb[3]);
    };

    if (c.norm) {
        // each thread rounds the tokens that ggml gave it to normalise
        ggml_compute_forward_rms_norm_mul_fused(params, c.norm, inputs);
        for (int64_t token = params->ith; token < p.n_tokens; token += params->nth) {
            quantize_inputs(p, token, row(token), 0, p.width);
        }
        return;
    }
    const int64_t per_token = ceil_div(p.width, 256);
    const int64_t n_pieces  = per_token * p.n_tokens;
    for (int64_t piece = n_pieces * params->ith / params->nth, end = n_pieces * (params->ith + 1) / params->nth;
         piece < end;) {
        const int64_t token = piece / per_token;
        const int64_t first = piece % per_token;
        const int64_t count = std::min(per_token - first, end - piece);
        quantize_inputs(p, token, row(token), first * 256, std::min(p.width, (first + count) * 256));
        piece += count;
    }
}

void combine_rows(const ggml_tensor * node, int64_t begin, int64_t end) {
    const auto combine = node->op == GGML_OP_ADD ? ggml_vec_add_f32 : ggml_vec_swiglu_f32;
    for (int64_t at = begin; at < ggml_nelements(node); at += node->ne[0]) {
        combine(end - begin, floats_of(node) + at, floats_of(node->src[0]) + at, floats_of(node->src[1]) + at);
    }
}

void compute_chain(const ggml_compute_params * params, const chain & c) {
    round_inputs(params, c);

    // Panels are numbered through all products. Those that are combined share their numbers instead.
    int64_t first_panel[MAX_PRODUCTS] = {}, n_panels = 0;
    for (int i = 0; i < c.n_products; ++i) {
        first_panel[i] = c.combined ? 0 : n_panels;
        n_panels       = first_panel[i] + ceil_div(c.products[i]->ne[0], PANEL_ROWS);
    }

    // Every task starts with cold memory, so few are better; but cores differ, and all should end together.
    // Each thread's first task is most of its share, and small ones even out the rest.
    const int64_t large   = std::max<int64_t>(1, n_panels * 3 / 4 / params->nth);
    const int64_t small   = std::max<int64_t>(1, large / 12);
    const int64_t n_small = ceil_div(std::max<int64_t>(0, n_panels - large * params->nth), small);
    const auto    row_of  = [&](int64_t task, int i) {
        const int64_t n_large = std::min<int64_t>(task, params->nth);
        const int64_t panel   = n_large * large + (task - n_large) * small - first_panel[i];
        return std::clamp<int64_t>(panel * PANEL_ROWS, 0, c.products[i]->ne[0]);
    };
    share(params, params->nth + n_small, [&](int64_t task) {
        for (int i = 0; i < c.n_products; ++i) {
            multiply_rows(product_of(params, c, i), row_of(task, i), row_of(task + 1, i));
        }
        if (c.combined) {
            combine_rows(c.combined, row_of(task, 0), row_of(task + 1, 0));
        }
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
        default:                  return {};
            // clang-format on
    }
    const bool repacked = weights->extra != nullptr;
    const bool fits     = ggml_is_matrix(weights) && weights->nb[0] == ggml_type_size(weights->type) &&
                      inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float) && ggml_is_contiguous(op);
    return has_product(type) && fits && !repacked ? std::optional(type) : std::nullopt;
}

size_t product_work_bytes(const ggml_tensor * op, weight_type type) {
    return ALIGNMENT + product_input_bytes(type, op->src[1]->ne[0], ggml_nrows(op->src[1]));
}

void compute_product(const ggml_compute_params * params, ggml_tensor * op, weight_type type) {
    compute_chain(params, { nullptr, { op }, 1, nullptr, type });
}

bool compute_product_chain(const ggml_compute_params * params, node_cursor & nodes) {
    node_cursor ahead = nodes;
    chain       c;
    if (!find_chain(ahead, c)) {
        return false;
    }
    compute_chain(params, c);
    nodes = ahead;
    return true;
}

}  // namespace dspark
