// The one object that llama.cpp's server calls. Every file of the server includes this, so it holds declarations alone.
#pragma once

#include "llama.h"
#include "prompt/request-settings.h"

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

class common_chat_session;
class common_json;
struct common_chat_templates_inputs;
struct common_params;
struct server_chat_params;
struct server_context_impl;
struct server_http_context;
struct server_http_req;
struct server_http_res;
struct server_models;
struct server_routes;
struct server_task;
struct server_task_result;
struct server_task_result_cmpl_final;

namespace httplib {
class Server;
struct Request;
}  // namespace httplib

namespace dspark {

class prompt_store;
class router_turn;
class upstream_slot;
class waiting_line;
struct loaded_model;
struct slot_table;

class server_hooks {
  public:
    using http_handler    = std::function<std::unique_ptr<server_http_res>(const server_http_req &)>;
    using signal_function = void (*)(int);

    //
    // A model's life and its slots, in hooks/slots.cpp. Unless noted, the thread that runs the model calls these.
    //

    void draft_failed(common_params & params);
    void after_loading(server_context_impl & context, const common_params & params);  // in hooks/upstream-slots.inc
    void before_unloading();

    // From any thread. Throws if waking would end the process.
    void before_waking() const;

    bool must_wait(const server_task & task);

    void before_launch(int slot, const server_task & task);
    void after_launch();
    void before_purging(int slot);
    void before_step();

    // The running slots, in the order in which their prompts are to be read.
    template <typename Slot> std::vector<Slot *> by_arrival(std::vector<Slot> & slots) const {
        std::vector<Slot *> ordered;
        for (const int id : ids_by_arrival()) {
            ordered.push_back(&slots[id]);
        }
        return ordered;
    }

    int  draft_limit(int slot) const;
    bool is_reply_text(llama_token token) const;

    // False if the reply ends without this token.
    bool takes_token(int slot, llama_token token);

    // Where in the end of its reply a stop string starts, or npos. One that is found ends the reply.
    size_t find_stop_string(int slot, const std::string & unsent);

    std::unique_ptr<server_task_result> finish_reply(int slot, std::unique_ptr<server_task_result_cmpl_final> result);

    //
    // Requests, in hooks/requests.cpp. These throw std::invalid_argument for one that cannot be met.
    //

    // Sets the prompt and the schema to check in the request's settings.
    using after_template = std::function<void(const common_chat_session &, common_json & settings)>;

    void           settle_chat(common_json & body, const server_chat_params & options) const;
    after_template before_template(const llama_vocab *            vocab,
                                   const server_chat_params &     options,
                                   const common_json &            body,
                                   const common_json &            schema,
                                   common_chat_templates_inputs & inputs) const;
    std::string    shown_prompt(const common_chat_session & session) const;

    bool may_log_prompt(const common_json & body) const;

    // For each prompt of a completion, before the chat's own grammar is added. `earlier` has the tasks of those before it.
    void read_request(server_task &                    task,
                      const std::vector<server_task> & earlier,
                      size_t                           n_prompts,
                      const server_http_req &          request,
                      const common_json &              body,
                      const common_params &            params,
                      const llama_vocab *              vocab,
                      int                              n_ctx) const;

    //
    // HTTP, in http/hooks.cpp
    //

    void set_up_listener(httplib::Server & listener, const common_params & params);
    void set_up_routes(server_http_context & http,
                       server_routes &       routes,
                       const common_params & params,
                       bool                  is_router,
                       http_handler (*catching)(http_handler));

    // Those that a browser must load before the chat app can ask for the key.
    std::unordered_set<std::string> app_routes() const;

    // True for a request that passes although llama.cpp does not know its host.
    bool        knows_host(const httplib::Request & request, const std::string & host) const;
    std::string why_forbidden(const httplib::Request & request, bool is_host_allowed) const;

    // Keeps a private request, and an error that quotes it, out of the log.
    http_handler discreet(http_handler handler) const;

    // Has `shutdown` end every reply first, and returns the handler to install in place of this one.
    signal_function prepare_stop(std::function<void(int)> & shutdown, signal_function handler) const;

    bool is_stopping() const;  // in hooks/requests.cpp

    //
    // A router, in router/hooks.cpp
    //

    // A request's hold on its model, which lasts until the proxy has its own.
    struct held_model {
        std::shared_ptr<router_turn> turn;
        bool                         has_waited = false;
    };

    // As server_models::ensure_model_ready(), after the requests that came first.
    held_model await_model(server_models &               models,
                           const std::string &           name,
                           bool                          may_load,
                           const server_http_req &       request,
                           const std::function<bool()> & should_stop) const;

    // The entry of a map by name that a client means, in whatever spelling.
    template <typename Map> auto find_model(Map & models, const std::string & name) const {
        names served;
        for (const auto & model : models) {
            served[model.first];
        }
        return models.find(served_name(served, name));
    }

    // Any local program can reach an inner server's port, so those need the key too.
    void        pass_api_keys(const common_params & params, std::vector<std::string> & environment) const;
    std::string inner_api_key(const common_params & params) const;

    std::string lost_model_error(const std::string & cause, bool is_in_stream) const;

  private:
    using names = std::map<std::string, bool>;

    void             adopt(slot_table table, const common_params & params);
    void             released(int slot);
    std::vector<int> ids_by_arrival() const;
    std::string      served_name(const names & served, const std::string & name) const;

    // From any thread: that of the model which is loaded, or else of the one that would be.
    prompt_store current_store(const common_params & params) const;

    std::shared_ptr<loaded_model> model;
    const common_params *         listener_params = nullptr;
};

extern server_hooks server;

}  // namespace dspark
