// A draft's output head on the CPU, for a few tokens only: its sketch picks them, and their own rows score them.
#include "heads.h"
#include "leaders.h"
#include "llama-context.h"
#include "llama-graph.h"
#include "llama-model-loader.h"
#include "llama-model.h"
#include "sketch.h"

#include <atomic>

namespace dspark {

namespace {

constexpr const char * SKETCH_NAME = "output.sketch";
constexpr const char * BASIS_NAME  = "output.sketch_basis";

constexpr int MAX_ROWS       = 128;  // each takes four of a graph's nodes
constexpr int BLOCKS_A_TASK  = 64;
constexpr int ROW_PARAMETER  = 8;    // of a node's op_params, after those of a custom operation
constexpr int PREFETCH_AHEAD = 4;    // rows of the head

struct shortlist : head_shortlist {
    head_sketch         sketch;
    const ggml_tensor * head;
    int                 n_candidates;

    std::vector<int32_t> batch_rows;  // of each output of the running graph
    std::atomic<int>     next_block;
};

template <typename T> T * row_of(const ggml_tensor * tensor, int64_t row) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor->data) + row * tensor->nb[1]);
}

//
// The graph's nodes, in order. Each runs on all threads.
//

void make_queries(shortlist & list, ggml_tensor * queries, int thread, int n_threads) {
    for (int row = thread; row < queries->ne[1]; row += n_threads) {
        list.sketch.make_query(row_of<float>(queries->src[0], row), row_of<uint8_t>(queries, row));
    }
    list.next_block = 0;
}

void estimate(shortlist & list, ggml_tensor * scores, int, int) {
    const int n_blocks = scores->ne[0] / head_sketch::BLOCK_TOKENS;
    for (int first; (first = list.next_block.fetch_add(BLOCKS_A_TASK)) < n_blocks;) {
        list.sketch.estimate(row_of<uint8_t>(scores->src[0], 0), scores->ne[1], first,
                             std::min(first + BLOCKS_A_TASK, n_blocks), row_of<float>(scores, 0), scores->ne[0]);
    }
}

// A list that comes out short ends in LLAMA_TOKEN_NULL.
void select_tokens(shortlist & list, ggml_tensor * tokens, int thread, int n_threads) {
    const int n_vocab = list.head->ne[1];
    for (int row = thread; row < tokens->ne[1]; row += n_threads) {
        const float * scores = row_of<float>(tokens->src[0], row);

        std::vector<std::pair<float, llama_token>> leaders;
        each_leader(scores, n_vocab, floor_for(scores, n_vocab, list.n_candidates * 3 / 2),
                    [&](llama_token token) { leaders.emplace_back(scores[token], token); });
        if (leaders.size() > static_cast<size_t>(list.n_candidates)) {
            std::nth_element(leaders.begin(), leaders.begin() + list.n_candidates, leaders.end(), std::greater<>());
        }
        leaders.resize(list.n_candidates, { 0.0f, LLAMA_TOKEN_NULL });
        std::transform(leaders.begin(), leaders.end(), row_of<llama_token>(tokens, row),
                       [](const auto & leader) { return leader.second; });
    }
}

void gather_weights(shortlist & list, ggml_tensor * weights, int thread, int n_threads) {
    const llama_token * tokens = row_of<llama_token>(weights->src[0], weights->op_params[ROW_PARAMETER]);
    const auto          source = [&](int i) {
        return row_of<char>(list.head, std::max(0, tokens[i]));
    };
    const int end = list.n_candidates * (thread + 1) / n_threads;
    for (int i = list.n_candidates * thread / n_threads; i < end; ++i) {
        prefetch_row(source(std::min(i + PREFETCH_AHEAD, end - 1)), weights->nb[1]);
        memcpy(row_of<char>(weights, i), source(i), weights->nb[1]);
    }
}

void hand_over(shortlist & list, ggml_tensor * node, int thread, int) {
    if (thread != 0) {
        return;
    }
    const int           row    = node->op_params[ROW_PARAMETER];
    const llama_token * tokens = row_of<llama_token>(node->src[0], row);
    const float *       logits = row_of<float>(node->src[1], 0);

    std::vector<llama_token_data> & candidates = list.rows[list.batch_rows[row]];
    candidates.clear();
    for (int i = 0; i < list.n_candidates && tokens[i] != LLAMA_TOKEN_NULL; ++i) {
        candidates.push_back({ tokens[i], logits[i], 0.0f });
    }
}

template <void (*COMPUTE)(shortlist &, ggml_tensor *, int, int)>
ggml_tensor * new_node(llm_graph_context &        graph,
                       ggml_type                  type,
                       int64_t                    width,
                       int64_t                    height,
                       std::vector<ggml_tensor *> sources,
                       int                        row = 0) {
    const ggml_custom_op_t compute = [](ggml_tensor * node, int thread, int n_threads, void * list) {
        COMPUTE(*static_cast<shortlist *>(list), node, thread, n_threads);
    };
    ggml_tensor * node =
        ggml_custom_4d(graph.ctx0, type, width, height, 1, 1, sources.data(), sources.size(), compute, GGML_N_TASKS_MAX,
                       static_cast<shortlist *>(graph.cparams.dspark.shortlist.get()));

    node->op_params[ROW_PARAMETER] = row;
    return node;
}

// A batch may run as several graphs, and in another order.
struct batch_rows_input : llm_graph_input_i {
    explicit batch_rows_input(shortlist & list) : list(list) {}

    void set_input(const llama_ubatch * ubatch) override {
        list.batch_rows.clear();
        for (uint32_t i = 0; i < ubatch->n_tokens; ++i) {
            if (ubatch->output[i]) {
                list.batch_rows.push_back(ubatch->data->batch_idxs[i]);
            }
        }
    }

    bool can_reuse(const llm_graph_params &) override { return true; }

    shortlist & list;
};

bool processor_has(const char * name) {
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    const auto         features =
        (ggml_backend_get_features_t) ggml_backend_reg_get_proc_address(cpu, "ggml_backend_get_features");
    for (const ggml_backend_feature * feature = features(cpu); feature->name; ++feature) {
        if (strcmp(feature->name, name) == 0) {
            return true;
        }
    }
    return false;
}

bool processor_reads_sketches() {
#if defined(DSPARK_SKETCH_AVX2)
    return processor_has("AVX2");
#elif defined(DSPARK_SKETCH_NEON)
    return true;
#else
    return false;
#endif
}

bool has_plain_head(const llama_model & model) {
    return model.output && !model.output_s && !model.output->extra && ggml_backend_buffer_is_host(model.output->buffer);
}

}  // namespace

int hooks::load_sketch(llama_model_base & draft) {
    const ggml_tensor * blocks = draft.ml->get_tensor_meta(SKETCH_NAME);
    const ggml_tensor * basis  = draft.ml->get_tensor_meta(BASIS_NAME);
    if (!blocks || !basis) {
        return 0;
    }
    const head_sketch sketch = { static_cast<int>(draft.hparams.n_embd), nullptr, nullptr };
    if (blocks->type != GGML_TYPE_I8 || basis->type != GGML_TYPE_F32 || sketch.width % (2 * sketch.GROUP) != 0) {
        throw std::runtime_error("the sketch of the draft's output head is damaged");
    }
    const bool    is_used  = draft.devices.empty() && processor_reads_sketches();
    const int     flags    = is_used ? 0 : draft.TENSOR_SKIP;
    const int64_t n_blocks = (draft.vocab.n_tokens() + sketch.BLOCK_TOKENS - 1) / sketch.BLOCK_TOKENS;

    draft.create_tensor(draft.tn(LLM_TENSOR_OUTPUT, "sketch"), { static_cast<int64_t>(sketch.block_bytes()), n_blocks },
                        flags);
    draft.create_tensor(draft.tn(LLM_TENSOR_OUTPUT, "sketch_basis"), { sketch.width, sketch.N_DIRECTIONS + 1 }, flags);
    return is_used ? draft.TENSOR_READ_LAZY : 0;
}

std::shared_ptr<const head_shortlist> use_shortlist(llama_context * draft, int n_candidates) {
    auto &              cparams = const_cast<llama_cparams &>(draft->get_cparams());
    const llama_model & own     = draft->get_model();
    const ggml_tensor * blocks  = own.get_tensor(SKETCH_NAME);

    // the target's head is finer than the draft's copy, and in memory anyway
    const llama_model & lender =
        cparams.ctx_other && has_plain_head(cparams.ctx_other->get_model()) ? cparams.ctx_other->get_model() : own;
    const bool pays = n_candidates > 0 && static_cast<uint32_t>(n_candidates) <= own.vocab.n_tokens() / 8;
    if (!blocks || !pays || !has_plain_head(lender) || cparams.n_seq_max * own.hparams.dflash_block_size > MAX_ROWS) {
        return nullptr;
    }

    auto list          = std::make_shared<shortlist>();
    list->sketch       = { static_cast<int>(own.hparams.n_embd), row_of<float>(own.get_tensor(BASIS_NAME), 0),
                           row_of<uint8_t>(blocks, 0), processor_has("AVX512_VBMI") };
    list->head         = lender.output;
    list->n_candidates = n_candidates;
    list->rows.resize(cparams.n_batch);
    LLAMA_LOG_INFO("%s: scoring the %d tokens that the head's sketch ranks highest\n", __func__, n_candidates);
    return cparams.dspark.shortlist = list;
}

bool hooks::build_shortlist(llm_graph_context & graph) {
    ggml_tensor * hidden = graph.res->t_h_nextn;
    const int64_t n_rows = hidden->ne[1];
    // larger batches only reserve memory
    if (!graph.cparams.dspark.shortlist || n_rows > MAX_ROWS) {
        return false;
    }
    auto &        list     = static_cast<shortlist &>(*graph.cparams.dspark.shortlist);
    const int64_t n_scores = GGML_PAD(list.head->ne[1], head_sketch::BLOCK_TOKENS);

    ggml_tensor * queries = new_node<make_queries>(graph, GGML_TYPE_I8, list.sketch.query_bytes(), n_rows, { hidden });
    ggml_tensor * scores  = new_node<estimate>(graph, GGML_TYPE_F32, n_scores, n_rows, { queries });
    ggml_tensor * tokens  = new_node<select_tokens>(graph, GGML_TYPE_I32, list.n_candidates, n_rows, { scores });
    ggml_build_forward_expand(graph.gf, tokens);

    // row by row, so that the gathered weights are still in the cache
    for (int row = 0; row < n_rows; ++row) {
        ggml_tensor * weights =
            new_node<gather_weights>(graph, list.head->type, hidden->ne[0], list.n_candidates, { tokens }, row);
        ggml_tensor * logits =
            ggml_mul_mat(graph.ctx0, weights, ggml_view_1d(graph.ctx0, hidden, hidden->ne[0], row * hidden->nb[1]));
        ggml_build_forward_expand(graph.gf, new_node<hand_over>(graph, GGML_TYPE_F32, 1, 1, { tokens, logits }, row));
    }
    graph.res->add_input(std::make_unique<batch_rows_input>(list));
    return true;
}

}  // namespace dspark
