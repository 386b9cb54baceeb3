// Keeps the text of messages from becoming control tokens.
//
// Before the template runs, a mark goes inside whatever spells such a token. Those that are still whole afterwards are
// the template's own. Unlike a flag on each string, a mark survives joining, splitting and tojson.
#pragma once

#include "server-common.h"

#include <array>
#include <set>
#include <string_view>
#include <unordered_map>

namespace dspark {

class message_marks {
  public:
    message_marks(const llama_vocab * vocab, const server_chat_params & options);

    // Marks what the template will see, and nothing that the grammar or the parser is made from.
    void mark(common_chat_templates_inputs & inputs);

    // The request's "prompt": the rendered text itself, or its tokens if a message could have spelt a control token.
    // Throws std::invalid_argument where such text cannot be kept as text.
    json prompt(const common_chat_templates_inputs & inputs, const common_chat_session & session);

    static std::string unmarked(std::string text);

  private:
    // The longest added token that starts the text, or nothing. One such as </think> can hold a control token.
    std::string_view added_at(std::string_view text) const;
    bool             is_control(std::string_view piece) const;
    bool             could_start_added(std::string_view end) const;

    // Their offsets and names.
    std::vector<std::pair<size_t, std::string_view>> controls_in(std::string_view text) const;

    std::string marked(std::string_view text, const std::set<llama_token> & spared = {});
    json        marked_json(const json & value);
    void        mark_json_text(std::string & text);
    void        mark_message(common_chat_msg & message);
    void        hide_separators(common_chat_msg & reply);
    void mark_prefill(std::string & rendered, const common_chat_msg & prefill, const common_chat_session & session);

    void require_schema_unseen(const common_chat_templates_inputs & inputs, const std::string & rendered) const;

    llama_tokens tokenized(const std::string & rendered) const;

    const llama_vocab *                               vocab;
    const server_chat_params &                        options;
    std::unordered_map<std::string_view, llama_token> added;
    std::set<size_t, std::greater<>>                  lengths;
    std::array<bool, 256>                             is_first_byte = {};
    size_t                                            n_found       = 0;
};

}  // namespace dspark
