// Our sources of drafts as llama.cpp's speculative implementations. Included by speculative.cpp, which keeps their base.
template <typename Source, common_speculative_type TYPE>
struct common_speculative_impl_scheduled final : public common_speculative_impl {
    Source source;

    common_speculative_impl_scheduled(const common_params_speculative & params, uint32_t n_seq) :
        common_speculative_impl(TYPE, n_seq, 0),
        source(params, n_seq) {
        n_max = source.rounds.max_length();
    }

    void begin(llama_seq_id seq_id, const llama_tokens &) override { source.rounds.begin(seq_id); }

    void end(llama_seq_id seq_id, llama_pos pos_end) override { source.end(seq_id, pos_end); }

    bool process(const common_batch & batch) override {
        source.process(batch);
        return true;
    }

    void draft(common_speculative_draft_params_vec & dparams) override { source.draft(dparams); }

    void accept(llama_seq_id seq_id, uint16_t n_accepted, bool is_other) override {
        if (!is_other) {
            source.rounds.accept(seq_id, n_accepted);
        }
    }
};

using common_speculative_impl_dspark = common_speculative_impl_scheduled<dspark_drafter, COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK>;
using common_speculative_impl_lookup = common_speculative_impl_scheduled<dspark_lookup, COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE>;
