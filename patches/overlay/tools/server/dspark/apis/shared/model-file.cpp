#include "model-file.h"

#include "common.h"
#include "ggml-cpp.h"

#include <cinttypes>
#include <filesystem>
#include <mutex>

namespace dspark::apis {

namespace {

json scalar_at(const gguf_context * header, int64_t key) {
    switch (gguf_get_kv_type(header, key)) {
        case GGUF_TYPE_UINT32:
            return gguf_get_val_u32(header, key);
        case GGUF_TYPE_INT32:
            return gguf_get_val_i32(header, key);
        case GGUF_TYPE_UINT64:
            return gguf_get_val_u64(header, key);
        case GGUF_TYPE_FLOAT32:
            return gguf_get_val_f32(header, key);
        case GGUF_TYPE_BOOL:
            return gguf_get_val_bool(header, key);
        case GGUF_TYPE_STRING:
            return gguf_get_val_str(header, key);
        default:
            return nullptr;
    }
}

void read_status(const std::string & path, model_file & file) {
    using namespace std::chrono;
    const auto location = std::filesystem::u8path(path);
    const auto time     = std::filesystem::last_write_time(location);
    const auto age      = duration_cast<system_clock::duration>(std::filesystem::file_time_type::clock::now() - time);
    file.n_bytes        = std::filesystem::file_size(location);
    file.modified       = system_clock::to_time_t(system_clock::now() - age);

    file.fingerprint.clear();
    while (file.fingerprint.size() < 64) {
        const std::string seed = string_format("%s %s %" PRIu64 " %" PRId64, file.fingerprint.c_str(), path.c_str(),
                                               file.n_bytes, (int64_t) time.time_since_epoch().count());
        file.fingerprint += string_format("%016" PRIx64, (uint64_t) std::hash<std::string>()(seed));
    }
}

}  // namespace

bool model_file::is_embedding_model() const {
    const json pooling = model_field("pooling_type");
    return pooling == LLAMA_POOLING_TYPE_MEAN || pooling == LLAMA_POOLING_TYPE_CLS ||
           pooling == LLAMA_POOLING_TYPE_LAST;
}

bool model_file::pools_by_rank() const {
    return model_field("pooling_type") == LLAMA_POOLING_TYPE_RANK;
}

bool model_file::template_mentions(const char * word) const {
    const std::string templates =
        fields.value("tokenizer.chat_template", "") + fields.value("tokenizer.chat_template.tool_use", "");
    return templates.find(word) != std::string::npos;
}

model_file read_model_file(const std::string & path) {
    static std::mutex                        mutex;
    static std::map<std::string, model_file> known;

    const std::lock_guard<std::mutex> lock(mutex);
    if (known.count(path)) {
        return known.at(path);
    }
    model_file             file;
    const gguf_context_ptr header(path.empty() ? nullptr : gguf_init_from_file(path.c_str(), { true, nullptr }));
    if (!header) {
        return file;
    }
    for (int64_t key = 0; key < gguf_get_n_kv(header.get()); ++key) {
        if (const json value = scalar_at(header.get(), key); !value.is_null()) {
            file.fields[gguf_get_key(header.get(), key)] = value;
        }
    }
    for (int64_t tensor = 0; tensor < gguf_get_n_tensors(header.get()); ++tensor) {
        const int64_t * shape = gguf_get_tensor_ne(header.get(), tensor);
        file.n_weights += shape[0] * shape[1] * shape[2] * shape[3];
    }
    for (const char * name : { "cls.weight", "cls.output.weight" }) {
        file.has_classifier |= gguf_find_tensor(header.get(), name) >= 0;
    }
    read_status(path, file);
    return known[path] = file;
}

}  // namespace dspark::apis
