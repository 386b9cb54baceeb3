// The hooks of a router, which serves several models through inner servers.
#include "dspark/hooks.h"

#include "dspark/apis/shared/errors.h"
#include "dspark/apis/shared/names.h"
#include "turn.h"

namespace dspark {

server_hooks::held_model server_hooks::await_model(server_models &               models,
                                                   const std::string &           name,
                                                   bool                          may_load,
                                                   const server_http_req &       request,
                                                   const std::function<bool()> & should_stop) const {
    const auto turn = std::make_shared<router_turn>(models, name);
    return { turn, may_load && turn->wait(request, should_stop) };
}

void server_hooks::pass_api_keys(const common_params & params, std::vector<std::string> & environment) const {
    const std::string variable = "LLAMA_API_KEY=";
    if (!params.api_keys.empty()) {
        const auto is_earlier = [&](const std::string & entry) {
            return string_starts_with(entry, variable);
        };
        environment.erase(std::remove_if(environment.begin(), environment.end(), is_earlier), environment.end());
        environment.push_back(variable + string_join(params.api_keys, ","));
    }
}

std::string server_hooks::inner_api_key(const common_params & params) const {
    return params.api_keys.empty() ? "" : params.api_keys.front();
}

std::string server_hooks::served_name(const names & served, const std::string & name) const {
    const auto found = apis::find_by_name(served, name);
    return found == served.end() ? name : found->first;
}

std::string server_hooks::lost_model_error(const std::string & cause, bool is_in_stream) const {
    return apis::lost_model_error(cause, is_in_stream);
}

}  // namespace dspark
