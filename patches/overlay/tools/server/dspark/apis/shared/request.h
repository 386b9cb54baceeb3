// A request in any of the APIs, put in the terms of the server's own chat route.
#pragma once

#include "fields.h"

namespace dspark::apis {

// The parts of one message.
class content {
  public:
    content() = default;

    explicit content(const std::string & text) { add_text(text); }

    void add_text(const std::string & text);
    void add_image(const std::string & url);
    void add_media(const json & part);
    void append(const content & other);

    bool empty() const { return parts.empty(); }

    // One string unless there are media, since some templates show nothing of a list.
    json value() const;

  private:
    json parts     = json::array();
    bool has_media = false;
};

// The model sees every tool as a function. This is what the client called it.
struct tool {
    enum kind_type { FUNCTION, CUSTOM, SEARCH };

    kind_type   kind = FUNCTION;
    std::string name;
    std::string space;

    std::string name_for_model() const { return space.empty() ? name : space + "." + name; }
};

struct request {
    explicit request(const json & body) : original(body), chat(field(body).members()) {}

    json                        original;
    json                        chat;  // fields that no reader takes out, such as llama.cpp's own, stay in it
    std::map<std::string, tool> tools;
    std::set<std::string>       left_out;
    int                         n_top_logprobs = -1;  // -1 without log-probabilities

    // The assistant's pieces share a message for as long as a template would show them in their order.
    void add_message(const std::string & role, const content & parts);
    void add_thinking(const std::string & text);
    void add_call(const std::string & id, const std::string & name, const std::string & arguments);
    void add_result(const std::string & id, const std::string & name, const content & parts);

    void add_function(const tool &        origin,
                      const std::string & description,
                      const field &       parameters,
                      const field &       strict);
    void add_custom(const tool & origin, std::string description, const field & grammar);

    // After the tools are added.
    void allow_tools(const std::vector<field> & names, const std::string & mode);
    void force_tool(const field & name);

    // The definition of a tool that a search found, which the caller shows in the search's result. At the prompt's
    // start, it would have the whole conversation read again.
    std::string show_found(const std::string & name_for_model);

    void set_schema(const field & schema, const std::string & description);
    void set_verbosity(const field & level);
    void set_logprobs(const field & n_top);

    // Puts the messages and tools into `chat`, with llama.cpp's `extra_params` on top.
    void finish(const field & source_of_messages);

    tool tool_named(const std::string & name_for_model) const;

    json messages = json::array();

  private:
    json & assistant_turn(bool may_follow_text, bool may_follow_calls);
    void   offer(const tool & origin, const std::string & description, const json & parameters, bool is_strict);

    json functions = json::array();
};

json        function_call(const std::string & id, const std::string & name, const std::string & arguments);
std::string custom_arguments(const field & input);

void require_direct_calls(const field & tool);

// Thinking that a client is to hand back unread. Another server's gives nothing.
std::string sealed(const std::string & thinking);
std::string unsealed(const std::string & seal);

// Such a request has `functions` for tools, and expects one `function_call` back.
bool uses_legacy_functions(const request & asked);

// Whether a Responses request lists this under `include`.
bool includes(const request & asked, const std::string & wanted);

request read_chat(const json & body);
request read_responses(const json & body);
request read_messages(const json & body);

}  // namespace dspark::apis
