// Our rounds as llama.cpp's speculative implementations. Included by speculative.cpp, which keeps their base.
template <typename Model, common_speculative_type TYPE>
struct common_speculative_impl_scheduled final : public common_speculative_impl {
    dspark::round_runner rounds;

    static std::unique_ptr<dspark::draft_source> make_model([[maybe_unused]] const common_params_speculative & params,
                                                     [[maybe_unused]] uint32_t                          n_seq) {
        if constexpr (std::is_void_v<Model>) {
            return nullptr;
        } else {
            return std::make_unique<Model>(params, n_seq);
        }
    }

    common_speculative_impl_scheduled(const common_params_speculative & params, uint32_t n_seq) :
        common_speculative_impl(TYPE, n_seq, 0),
        rounds(params, n_seq, make_model(params, n_seq)) {
        n_max = rounds.max_length();
    }

    void begin(llama_seq_id seq_id, const llama_tokens &) override { rounds.begin(seq_id); }

    void end(llama_seq_id seq_id, llama_pos pos_end) override { rounds.end(seq_id, pos_end); }

    bool process(const common_batch & batch) override {
        rounds.process(batch);
        return true;
    }

    void draft(common_speculative_draft_params_vec & dparams) override { rounds.draft(dparams); }

    // the next round's text shows what was accepted, and more
    void accept(llama_seq_id, uint16_t, bool) override {}
};

using common_speculative_impl_dspark =
    common_speculative_impl_scheduled<dspark::block_drafter, COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK>;
using common_speculative_impl_small_model =
    common_speculative_impl_scheduled<dspark::small_model, COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE>;
using common_speculative_impl_lookup = common_speculative_impl_scheduled<void, COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE>;
