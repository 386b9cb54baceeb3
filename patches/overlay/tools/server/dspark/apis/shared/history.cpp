#include "history.h"

#include "common.h"

#include <algorithm>

namespace dspark::apis {

namespace {

constexpr size_t NO_PLACE = SIZE_MAX;

struct past_call {
    std::string id;
    std::string name;
    size_t      turn;               // the index of the first call of its turn
    size_t      answer = NO_PLACE;  // the place of its result among the messages
};

struct past_result {
    size_t place;
    size_t turn;     // the latest turn before it has the calls from this index
    size_t n_calls;  // up to this one
    bool   is_paired = false;
};

// Assistant's messages that follow one another are one turn.
void list_calls(const json & messages, std::vector<past_call> & calls, std::vector<past_result> & results) {
    size_t next_turn = 0;
    for (size_t place = 0; place < messages.size(); ++place) {
        const json & message = messages[place];
        for (const json & call : message.value("tool_calls", json::array())) {
            calls.push_back({ call.value("id", ""), call.at("function").value("name", ""), next_turn });
        }
        if (message.at("role") != "assistant") {
            next_turn = calls.size();
        }
        if (message.at("role") == "tool" && !calls.empty()) {
            results.push_back({ place, calls.back().turn, calls.size() });
        }
    }
}

// Gives each result the first open call with its key in the latest turn. Some clients use the same ids in every turn.
template <typename call_key, typename result_key>
void pair_by(std::vector<past_call> &   calls,
             std::vector<past_result> & results,
             bool                       reaches_earlier_turns,
             call_key                   key_of_call,
             result_key                 key_of_result) {
    std::map<std::string, std::set<size_t>> open;
    for (size_t index = 0; index < calls.size(); ++index) {
        if (const std::string key = key_of_call(calls[index]); calls[index].answer == NO_PLACE && !key.empty()) {
            open[key].insert(index);
        }
    }
    for (past_result & result : results) {
        if (result.is_paired) {
            continue;
        }
        std::set<size_t> & candidates = open[key_of_result(result)];
        auto               call       = candidates.lower_bound(result.turn);
        if (call == candidates.end() || *call >= result.n_calls) {
            if (!reaches_earlier_turns || call == candidates.begin()) {
                continue;
            }
            --call;
        }
        calls[*call].answer = result.place;
        result.is_paired    = true;
        candidates.erase(call);
    }
}

std::vector<past_call> paired_calls(const json & messages) {
    std::vector<past_call>   calls;
    std::vector<past_result> results;
    list_calls(messages, calls, results);

    const auto said = [&](const char * key) {
        return [&messages, key](const past_result & result) {
            return messages[result.place].value(key, "");
        };
    };
    pair_by(calls, results, true, [](const past_call & call) { return call.id; }, said("tool_call_id"));
    pair_by(calls, results, false, [](const past_call & call) { return call.name; }, said("name"));

    const auto any = [](const auto &) {
        return "any";
    };
    pair_by(calls, results, false, any, any);
    return calls;
}

json missing_result(const past_call & call) {
    return {
        { "role",         "tool"                 },
        { "tool_call_id", call.id                },
        { "name",         call.name              },
        { "content",      "No result was given." }
    };
}

}  // namespace

json with_results_in_order(const json & messages, const field & source) {
    const std::vector<past_call> calls = paired_calls(messages);

    // A result moves up to the first place that it or the result of a later call has.
    std::vector<std::vector<const past_call *>> due(messages.size());
    std::vector<bool>                           is_answer(messages.size());
    size_t                                      place = NO_PLACE, answered_turn = NO_PLACE;
    for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
        if (call->answer != NO_PLACE) {
            is_answer[call->answer] = true;
            place                   = std::min(place, call->answer);
            answered_turn           = call->turn;
        }
        if (call->turn == answered_turn) {
            due[place].push_back(&*call);
        }
    }
    json ordered = json::array();
    for (size_t at = 0; at < messages.size(); ++at) {
        for (auto call = due[at].rbegin(); call != due[at].rend(); ++call) {
            ordered.push_back((*call)->answer == NO_PLACE ? missing_result(**call) : messages[(*call)->answer]);
        }
        if (!is_answer[at]) {
            ordered.push_back(messages[at]);
        }
    }
    if (ordered.back().at("role") == "assistant" && messages.back().at("role") != "assistant") {
        source.refuse(
            "ends with a result that the model could not pair with its call, as the result of a later call has been "
            "answered already. Send each result before the assistant's next message.");
    }
    return ordered;
}

std::string thinking_in(const field & message) {
    for (const char * key : { "reasoning_content", "reasoning", "reasoning_text", "thinking" }) {
        if (!message[key].is_unused()) {
            return message[key].text();
        }
    }
    // Clients that send these lists beside a text send the same thinking twice.
    for (const char * list : { "reasoning_details", "thinking_blocks" }) {
        std::vector<std::string> texts;
        for (const field & block : message[list].items()) {
            for (const char * key : { "text", "summary", "thinking" }) {
                if (!block[key].is_unused()) {
                    texts.push_back(block[key].text());
                }
            }
        }
        if (!texts.empty()) {
            return string_join(texts, "\n");
        }
    }
    return "";
}

std::optional<std::string> result_as_data(const field & result) {
    const json value   = result.value();
    const auto is_part = [](const json & item) {
        return item.is_object() && item.contains("type");
    };
    if (!result || result.is_text() || (value.is_array() && std::all_of(value.begin(), value.end(), is_part))) {
        return {};
    }
    return value.dump();
}

std::string arguments_text(const field & arguments) {
    const json value = arguments.is_text() ? json::parse_no_throw(arguments.text()) : arguments.value();
    if (value.is_null() || (value.is_array() && value.empty())) {  // how some languages write an empty object
        return "";
    }
    if (value.is_string() && json::parse_no_throw(value.get<std::string>()).is_object()) {  // encoded twice
        return value.get<std::string>();
    }
    return arguments.is_text() ? arguments.text() : arguments.object().dump();
}

}  // namespace dspark::apis
