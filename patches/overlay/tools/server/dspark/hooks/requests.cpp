// The hooks that see a request before it becomes a task, on its own thread.
#include "dspark/chat/reply-check.h"
#include "dspark/guards/request-limits.h"
#include "dspark/guards/stopping.h"
#include "dspark/hooks.h"
#include "dspark/prompt/chat-rules.h"
#include "dspark/prompt/message-marks.h"
#include "dspark/slots/own-spelling.h"
#include "server-http.h"
#include "server-task.h"

#include <algorithm>

namespace dspark {

namespace {

int32_t count_field(const json & body, const char * name, int32_t otherwise) {
    const json given = json_value(body, name, json());
    if (!given.is_null() && !(given.is_number() && given.get<double>() >= 0 && given.get<double>() <= INT32_MAX)) {
        throw std::invalid_argument(string_format("Field '%s': must be a number from 0 to %d", name, INT32_MAX));
    }
    return given.is_null() ? otherwise : given.get<int32_t>();
}

bool allows_storing(const json & body) {
    const json given = json_value(body, "store_prompt", json());
    if (!given.is_null() && !given.is_boolean()) {
        throw std::invalid_argument("Field 'store_prompt': must be true or false");
    }
    return given != false;
}

std::string header_of(const server_http_req & request, std::string_view lower_name) {
    for (const auto & [name, value] : request.headers) {
        if (std::equal(name.begin(), name.end(), lower_name.begin(), lower_name.end(),
                       [](unsigned char a, char b) { return std::tolower(a) == b; })) {
            return value;
        }
    }
    return "";
}

std::string api_key_of(const server_http_req & request) {
    constexpr std::string_view BEARER = "Bearer ";

    std::string key = header_of(request, "authorization");
    key             = key.empty() ? header_of(request, "x-api-key") : key;
    return string_starts_with(key, BEARER) ? key.substr(BEARER.size()) : key;
}

}  // namespace

void server_hooks::settle_chat(json & body, const server_chat_params & options) const {
    settle_request(body, options);
}

server_hooks::after_template server_hooks::before_template(const llama_vocab *            vocab,
                                                           const server_chat_params &     options,
                                                           const json &                   body,
                                                           const json &                   schema,
                                                           common_chat_templates_inputs & inputs) const {
    inputs.chat_template_kwargs[STRICT_TOOLS] = strict_tools_of(body).dump();
    hide_found_tools(body, inputs);

    const auto marks = std::make_shared<message_marks>(vocab, options);
    marks->mark(inputs);
    return [marks, &schema, &inputs](const common_chat_session & session, json & settings) {
        require_tool_grammar(inputs, session);
        settings[REPLY_SCHEMA] = schema;
        settings["prompt"]     = marks->prompt(inputs, session);
    };
}

std::string server_hooks::shown_prompt(const common_chat_session & session) const {
    return message_marks::unmarked(session.prompt().str());
}

bool server_hooks::may_log_prompt(const json & body) const {
    return allows_storing(body);
}

void server_hooks::read_request(server_task &                    task,
                                const std::vector<server_task> & earlier,
                                size_t                           n_prompts,
                                const server_http_req &          request,
                                const json &                     body,
                                const common_params &            params,
                                const llama_vocab *              vocab,
                                int                              n_ctx) const {
    check_limits(task.params, body, n_prompts, n_ctx);

    request_settings & settings = task.params.dspark;
    if (!earlier.empty()) {
        settings = earlier.front().params.dspark;
        return;
    }
    check_logit_bias(body, vocab);
    settings.loop_limit =
        count_field(body, "loop_limit", task.params.sampling.ignore_eos ? 0 : params.dspark.loop_limit);
    settings.draft_limit  = count_field(body, "speculative.n_max", settings.draft_limit);
    settings.store_prompt = allows_storing(body);
    settings.api_key      = params.api_keys.empty() ? "" : api_key_of(request);
    settings.check        = std::make_shared<const reply_check>(body);

    const prompt_store store = current_store(params);  // whose files do not say which key wrote them
    past_replies.apply(task, body, params.api_keys.size() > 1 ? nullptr : &store, vocab, n_ctx);
}

bool server_hooks::is_stopping() const {
    return are_replies_stopped;
}

}  // namespace dspark
