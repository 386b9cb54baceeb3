// Has a slot's file record its model and a checksum, and refuses one that is damaged or from another model.
#pragma once

#include "dspark/apis/shared/errors.h"
#include "dspark/apis/shared/exchange.h"
#include "dspark/slots/prompt-store.h"

namespace dspark {

inline apis::handler with_stamped_files(const apis::handler &         slot_action,
                                        const common_params &         params,
                                        std::function<prompt_store()> current_store) {
    return [slot_action, &params, current_store](const server_http_req & request) {
        const std::string action = request.get_param("action");
        const json        name   = json::parse_no_throw(request.body).value("filename", json());
        if (params.slot_save_path.empty() || !name.is_string() || !fs_validate_filename(name.get<std::string>())) {
            return slot_action(request);
        }
        const auto file = std::filesystem::u8path(params.slot_save_path + name.get<std::string>());
        if (action == "restore") {
            try {
                current_store().check(file);
            } catch (const std::runtime_error & cause) {
                throw std::invalid_argument(std::string("Unable to restore slot: ") + cause.what());
            }
        }
        server_http_res_ptr response = slot_action(request);
        // Without a body, the client has left, and the file may be unfinished.
        if (action == "save" && response->status == 200 && !response->data.empty() &&
            !current_store().stamp(file, {})) {
            throw std::runtime_error("Unable to save slot");
        }
        return response;
    };
}

}  // namespace dspark
