// One call of an inner route, which may be in this process or behind the router's proxy.
#pragma once

#include "reply.h"
#include "server-http.h"

#include <future>

namespace dspark::apis {

using handler = server_http_context::handler_t;

struct inner_route {
    handler     call;
    std::string path;

    // The whole answer. Throws a `failure`.
    json ask(const server_http_req & outer, const json & body) const;
};

class exchange : public server_http_res {
  public:
    exchange(const inner_route & route, const server_http_req & outer, std::string body);
    ~exchange() override;

    void on_complete() override;

    // One of these three makes the call.
    void pass_on();
    void translate_whole(std::unique_ptr<reply> given);
    void translate_stream(std::unique_ptr<reply> given, int keep_alive_seconds);

  private:
    void adopt(server_http_res_ptr answered);
    bool has_events() const;
    void answer(const json & error);
    bool take_body();
    bool step(std::string & out);
    void await_answer();
    void read_events();
    void read_line(const std::string & line);

    std::atomic<bool> is_abandoned = false;

    // Each of these refers to those before it.
    const handler                    route;
    const std::function<bool()>      should_stop;
    const server_http_req            inner_request;
    std::future<server_http_res_ptr> pending;
    server_http_res_ptr              inner;

    using clock = std::chrono::steady_clock;

    std::chrono::seconds patience{ 0 };  // the longest silence; 0 for any
    clock::time_point    last_sent = clock::now();
    bool                 is_pinged = false;

    std::unique_ptr<reply> translator;
    std::string            unread;
    json                   failed;
    bool                   is_done = false;
};

server_http_res_ptr json_response(const json & body, int status = 200);

// A body that is a whole stream of Ollama's too.
server_http_res_ptr json_line(const json & body);

// Names them in the log, and in a header of the response.
void warn_of(const std::set<std::string> & left_out, server_http_res & response);

}  // namespace dspark::apis
