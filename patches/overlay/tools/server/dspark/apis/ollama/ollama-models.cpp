// Ollama's routes that describe models.
#include "common.h"
#include "dspark/apis/shared/errors.h"
#include "ollama.h"

namespace dspark::apis {

namespace {

// llama.cpp's "Q4_K - Medium" is Ollama's "Q4_K_M".
std::string type_name(const model_file & file) {
    const json type = file.fields.value("general.file_type", json());
    if (!type.is_number_integer()) {
        return "unknown";
    }
    std::string name = llama_ftype_name((llama_ftype) type.get<int>());
    for (const auto & [theirs, ours] : std::initializer_list<std::pair<const char *, const char *>>{
             { "all ",      ""   },
             { " - Small",  "_S" },
             { " - Medium", "_M" },
             { " - Large",  "_L" }
    }) {
        string_replace_all(name, theirs, ours);
    }
    return name.substr(0, name.find_first_of(" ,"));
}

json details_of(const model_file & file) {
    const bool is_large = file.n_weights >= 1e9;
    return {
        { "parent_model", "" },
        { "format", "gguf" },
        { "family", file.architecture() },
        { "families", json::array({ file.architecture() }) },
        { "parameter_size", string_format(is_large ? "%.1fB" : "%.2fM", file.n_weights / (is_large ? 1e9 : 1e6)) },
        { "quantization_level", type_name(file) },
    };
}

json entry_of(const served_model & model) {
    const model_file  file = model.file();
    const std::string name = model.name + (model.name.find(':') == std::string::npos ? ":latest" : "");
    return {
        { "name",        name                       },
        { "model",       name                       },
        { "modified_at", ollama_time(file.modified) },
        { "size",        file.n_bytes               },
        { "digest",      file.fingerprint           },
        { "details",     details_of(file)           },
    };
}

json capabilities_of(const served_model & model, const model_file & file) {
    const auto mentions = [&](const char * word) {
        return file.template_mentions(word);
    };
    const bool chats = model.suits(purpose::CHAT);
    json       found = json::array();
    for (const auto & [name, is_had] : std::initializer_list<std::pair<const char *, bool>>{
             { "completion", chats                                                         },
             { "tools",      chats && mentions("tools")                                    },
             { "thinking",   chats && (mentions("enable_thinking") || mentions("<think>")) },
             { "embedding",  model.suits(purpose::EMBEDDING)                               },
    }) {
        if (is_had) {
            found.push_back(name);
        }
    }
    return found;
}

// Older clients call it `name`.
field name_in(const field & body) {
    return body[body["model"].is_unused() ? "name" : "model"];
}

}  // namespace

server_http_res_ptr ollama_tags(const inner_server & server, const server_http_req & outer) {
    json entries = json::array();
    for (const served_model & model : server.models(outer)) {
        entries.push_back(entry_of(model));
    }
    return json_response({
        { "models", entries }
    });
}

server_http_res_ptr ollama_ps(const inner_server & server, const server_http_req & outer) {
    constexpr int YEAR    = 365 * 24 * 3600;
    const int     idle    = server.params.sleep_idle_seconds;
    json          entries = json::array();
    for (const served_model & model : server.models(outer)) {
        if (model.is_loaded) {
            json entry              = entry_of(model);
            entry["expires_at"]     = ollama_time(std::time(nullptr) + (idle > 0 ? idle : int64_t(100) * YEAR));
            entry["size_vram"]      = model.is_on_gpu ? entry.at("size") : json(0);
            entry["context_length"] = model.n_ctx;
            entries.push_back(entry);
        }
    }
    return json_response({
        { "models", entries }
    });
}

// Apps pull a model to be sure that it is there.
server_http_res_ptr ollama_pull(const inner_server & server, const server_http_req & outer) {
    const json        given = json::parse(outer.body);
    const std::string name  = name_in(field(given)).text();
    if (!server.named(outer, name)) {
        throw failure{ error_of(404, "model '" + name +
                                         "' not found, and downloads are not offered by this server. /api/tags lists "
                                         "the models that `dspark serve` was given.") };
    }
    return json_line({
        { "status", "success" }
    });
}

server_http_res_ptr ollama_show(const inner_server & server, const server_http_req & outer) {
    const json given = json::parse(outer.body);
    const json named = {
        { "model", name_in(field(given)).value() }
    };
    const served_model model = server.chosen(outer, named, purpose::ANY, 404);
    const model_file   file  = model.file();

    json information = file.fields;
    information.erase("tokenizer.chat_template");
    information["general.parameter_count"] = file.n_weights;
    information["general.basename"]        = model.name;
    if (model.n_ctx > 0) {  // apps fill their prompts up to this, and `num_ctx` cannot raise it
        information[file.architecture() + ".context_length"] = model.n_ctx;
    }
    return json_response({
        { "modelfile", "" },
        { "parameters", model.n_ctx > 0 ? "num_ctx " + std::to_string(model.n_ctx) : "" },
        { "template", file.fields.value("tokenizer.chat_template", "") },
        { "details", details_of(file) },
        { "model_info", information },
        { "capabilities", capabilities_of(model, file) },
        { "modified_at", ollama_time(file.modified) },
    });
}

}  // namespace dspark::apis
