// A private folder of saved slots, each found by its tokens and valid for one model alone.
//
// A file is llama.cpp's slot file, then the tokens, a checksum and a trailer; docs/formats.md has the layout. Several servers may share
// the folder, so any file may vanish at any time.
#pragma once

#include "common.h"

#include <filesystem>
#include <functional>
#include <optional>

namespace dspark {

class prompt_store {
  public:
    using path = std::filesystem::path;

    struct entry {
        path         file;
        llama_tokens tokens;
        size_t       n_shared = 0;  // with the start of the tokens that were looked for
    };

    prompt_store() = default;
    explicit prompt_store(const common_params & params);

    bool is_on() const { return !folder.empty(); }

    // This model's files, whether they are intact or not.
    std::vector<entry> entries(const llama_tokens & tokens) const;

    // The intact file that shares the most tokens, if that is at least `n_wanted`. This counts as its use. Damaged files
    // that would have been chosen are deleted.
    std::optional<entry> find(const llama_tokens & tokens, size_t n_wanted) const;

    // `write` fills the file that it is given. A failure is logged, and costs only time.
    void keep(const llama_tokens & tokens, const std::function<bool(const std::string &)> & write) const;

    // These two serve llama-server's own slot files too.
    bool stamp(const path & file, const llama_tokens & tokens) const;

    // Throws std::runtime_error if the file is damaged or another model's. Stock's files say neither, and pass.
    void check(const path & file) const;

  private:
    void trim() const;

    path        folder;
    uintmax_t   max_bytes = 0;
    std::string key;
};

}  // namespace dspark
