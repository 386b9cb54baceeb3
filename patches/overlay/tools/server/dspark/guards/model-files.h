// Notices a model file that was deleted or damaged while the server slept. Loading it would end the process.
#pragma once

#include "common.h"
#include "ggml-cpp.h"

#include <filesystem>
#include <map>
#include <stdexcept>

namespace dspark {

class model_files {
  public:
    // The first call counts, so that waking does not write what other threads read.
    void remember(const common_params & params) {
        for (const std::string & name : { params.model.path, params.speculative.draft.mparams.path }) {
            if (!name.empty() && !sizes.count(name)) {
                sizes[name] = size_of(name);
            }
        }
    }

    void require_intact() const {
        for (const auto & [name, size] : sizes) {
            if (size_of(name) < size || !gguf_context_ptr(gguf_init_from_file(name.c_str(), { true, nullptr }))) {
                throw std::runtime_error("The model file '" + name +
                                         "' was deleted or damaged while the server was idle. Put it back, or run "
                                         "`dspark serve` again.");
            }
        }
    }

  private:
    static uintmax_t size_of(const std::string & name) {
        std::error_code error;
        const uintmax_t size = std::filesystem::file_size(std::filesystem::u8path(name), error);
        return error ? 0 : size;
    }

    std::map<std::string, uintmax_t> sizes;
};

}  // namespace dspark
