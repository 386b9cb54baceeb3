// What the server's own chat route answers, put in the terms of the API that was asked.
#pragma once

#include "request.h"

#include <optional>

namespace dspark::apis {

class reply {
  public:
    explicit reply(request asked) : asked(std::move(asked)) {}

    virtual ~reply() = default;

    // The chat route's whole answer, or each chunk of its stream and then `finish`. `fail` may come at any point.
    virtual void read(json chunk)         = 0;
    virtual void finish()                 = 0;
    virtual void fail(const json & error) = 0;

    // An event that says nothing, also at any point. Some clients time out between events, and a comment is none.
    virtual void keep_alive() = 0;

    virtual const char * stream_type() const { return "text/event-stream"; }

    // For a client that streams: the events since the last call.
    std::string take_events() { return std::exchange(events, ""); }

    // For one that does not.
    json whole;

  protected:
    void send(const std::string & name, const json & data);

    // The keep-alive of OpenAI's two kinds of completion. `choice` has the fields that only one kind has.
    void send_empty_chunk(const std::string & id, const char * object, json choice);

    // The entries of a choice that stand for text, each with as many alternatives as were asked for.
    json logprobs_of(const json & choice) const;

    // The client's own stop string, if one ended the reply.
    std::optional<std::string> stop_string(const json & chunk) const;

    const request asked;
    std::string   events;
};

// For the APIs whose reply is a list of blocks. A whole reply is also built from a stream, so the two cannot differ.
class block_reply : public reply {
  public:
    using reply::reply;

    void read(json chunk) final;
    void finish() final;

  protected:
    struct block {
        enum kind_type { THINKING, TEXT, CALL };

        kind_type   kind = TEXT;
        std::string id;    // of a call
        tool        called;
        std::string text;  // for a call, its arguments
        json        logprobs = json::array();
        bool        is_cut   = false;
    };

    virtual void on_start()                                                                     = 0;
    virtual void on_open(const block & opened)                                                  = 0;
    virtual void on_add(const block & current, const std::string & text, const json & logprobs) = 0;
    virtual void on_close(const block & closed)                                                 = 0;
    virtual void on_finish()                                                                    = 0;

    virtual void on_progress(const json & /* progress */) {}

    // With the server's own notices, such as "thinking_cut".
    json with_notices(json data) const;

    bool is_cut() const { return finish_reason == "length"; }

    json        last_chunk = json::object();
    std::string finish_reason;
    size_t      n_closed    = 0;  // blocks
    int         n_prompt    = 0;  // tokens
    int         n_cached    = 0;
    int         n_generated = 0;
    int         n_thinking  = 0;

  private:
    void read_delta(const json & delta, const json & logprobs);
    void add(block::kind_type kind, const std::string & text, const json & logprobs = json::array());
    void open(block next);
    void close();
    void add_late_text();

    std::optional<block> current;
    std::string          late_text;  // waits for a call to be complete
    int                  n_calls    = 0;
    bool                 is_started = false;
};

std::unique_ptr<reply> chat_reply(request asked);
std::unique_ptr<reply> responses_reply(request asked);
std::unique_ptr<reply> messages_reply(request asked);

}  // namespace dspark::apis
