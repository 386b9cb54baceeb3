// dspark_drafter as one of llama.cpp's speculative implementations. Included by speculative.cpp, which keeps their base.
struct common_speculative_impl_dspark final : public common_speculative_impl {
    dspark_drafter drafter;

    common_speculative_impl_dspark(const common_params_speculative & params, uint32_t n_seq) :
        common_speculative_impl(COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK, n_seq, 0),
        drafter(params, n_seq) {
        n_max = drafter.max_length();
    }

    void begin(llama_seq_id seq_id, const llama_tokens &) override { drafter.begin(seq_id); }

    void end(llama_seq_id seq_id, llama_pos pos_end) override { drafter.end(seq_id, pos_end); }

    bool process(const common_batch & batch) override {
        drafter.process(batch);
        return true;
    }

    void draft(common_speculative_draft_params_vec & dparams) override { drafter.draft(dparams); }

    void accept(llama_seq_id seq_id, uint16_t n_accepted, bool is_other) override {
        if (!is_other) {
            drafter.accept(seq_id, n_accepted);
        }
    }
};
