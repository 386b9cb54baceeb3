#include "exchange.h"

#include "dspark/guards/stopping.h"
#include "errors.h"
#include "server-common.h"

namespace dspark::apis {

namespace {

json interruption() {
    return are_replies_stopped ? error_of(503, "The server is shutting down.") : error_of(500, "The reply broke off.");
}

json error_in(const std::string & body, int status) {
    const json error = json::parse_no_throw(body).value("error", json());
    return error.is_object() ? error : error_of(status, body);
}

}  // namespace

json inner_route::ask(const server_http_req & outer, const json & body) const {
    exchange response(*this, outer, body.dump_safe());
    response.pass_on();
    response.on_complete();
    if (response.status != 200) {
        throw failure{ error_in(response.data, response.status) };
    }
    return json::parse(response.data);
}

exchange::exchange(const inner_route & route, const server_http_req & outer, std::string body) :
    route(route.call),
    should_stop([this, &is_gone = outer.should_stop] { return are_replies_stopped || is_abandoned || is_gone(); }),
    inner_request{ outer.params,    outer.headers, route.path, outer.query_string,
                   std::move(body), outer.files,   should_stop } {}

exchange::~exchange() {
    is_abandoned = true;  // so that `pending`, which waits for its thread, ends soon
}

void exchange::on_complete() {
    if (inner) {
        inner->on_complete();
    }
}

void exchange::adopt(server_http_res_ptr answered) {
    inner        = std::move(answered);
    status       = inner->status;
    headers      = inner->headers;
    content_type = inner->content_type;
}

void exchange::pass_on() {
    adopt(route(inner_request));
    if (!has_events()) {
        take_body();
        return;
    }
    next = [this](std::string & out) {
        const bool has_more = inner->next(out);
        if (are_replies_stopped) {
            out += "\n\ndata: " + error_object(interruption()).dump_safe() + "\n\n";
        }
        return has_more && !are_replies_stopped;
    };
}

void exchange::translate_whole(std::unique_ptr<reply> given) {
    translator = std::move(given);
    adopt(route(inner_request));
    if (has_events()) {
        for (std::string unsent; step(unsent);) {
        }
        content_type = server_http_res().content_type;
    } else if (take_body()) {
        translator->read(json::parse(data));
    } else {
        return;
    }
    failed.is_null() ? void(data = translator->whole.dump_safe()) : answer(failed);
}

// The inner route answers only once the model is loaded and has room. If that takes long, the stream starts without
// it, at the price that a refusal then comes as an event and not as a status.
void exchange::translate_stream(std::unique_ptr<reply> given, int keep_alive_seconds) {
    translator = std::move(given);
    patience   = std::chrono::seconds(std::max(keep_alive_seconds, 0));
    pending    = std::async(patience.count() ? std::launch::async : std::launch::deferred,
                            [this] { return route(inner_request); });
    if (pending.wait_for(patience) != std::future_status::timeout) {
        adopt(pending.get());
        if (!has_events()) {
            take_body();
            return;
        }
    }
    content_type = translator->stream_type();
    next         = [this](std::string & out) {
        return step(out);
    };
}

bool exchange::has_events() const {
    return inner->status == 200 && inner->is_stream() && string_starts_with(inner->content_type, "text/event-stream");
}

void exchange::answer(const json & error) {
    status = status_of(error);
    data   = error_object(error).dump_safe();
}

// The proxy streams whole answers too. True if this one is a success.
bool exchange::take_body() {
    data = std::move(inner->data);
    for (bool has_more = inner->is_stream(); has_more;) {
        std::string piece;
        has_more = inner->next(piece);
        data += piece;
    }
    if (data.empty() || (inner->is_stream() && json::parse_no_throw(data).is_discarded())) {
        answer(interruption());
    }
    return status == 200;
}

// Translates what the inner route has next. False once the reply has ended, in whatever way.
bool exchange::step(std::string & out) {
    try {
        inner ? read_events() : await_answer();
    } catch (const std::invalid_argument & error) {
        failed = error_of(400, error.what());
    } catch (const std::exception & error) {
        failed = are_replies_stopped ? interruption() : error_of(500, error.what());
    }
    if (!failed.is_null()) {
        translator->fail(with_our_remedies(failed));
    }
    const bool goes_on = !is_done && failed.is_null();

    // Progress on a prompt keeps the inner stream from pinging, and yet gives the client nothing.
    out = translator->take_events();
    if (goes_on && out.empty() && patience.count() && (is_pinged || clock::now() >= last_sent + patience)) {
        translator->keep_alive();
        out = translator->take_events();
    }
    if (!out.empty()) {
        last_sent = clock::now();
        is_pinged = false;
    }
    return goes_on;
}

void exchange::await_answer() {
    if (pending.wait_until(last_sent + patience) == std::future_status::ready) {
        adopt(pending.get());
        if (!has_events()) {
            take_body();
            failed = error_in(data, status);
        }
    }
}

void exchange::read_events() {
    std::string piece;
    const bool  has_more = inner->next(piece);
    unread += piece;
    for (size_t end; !is_done && failed.is_null() && (end = unread.find('\n')) != std::string::npos;) {
        read_line(unread.substr(0, end));
        unread.erase(0, end + 1);
    }
    if (!is_done && failed.is_null() && (!has_more || are_replies_stopped)) {
        failed = interruption();
    }
}

void exchange::read_line(const std::string & line) {
    const std::string_view prefix = "data: ";
    if (line == ":") {
        is_pinged = true;
    } else if (line == "data: [DONE]") {
        translator->finish();
        is_done = true;
    } else if (string_starts_with(line, prefix)) {
        json chunk = json::parse_no_throw(line.substr(prefix.size()));
        if (chunk.contains("error")) {
            failed = chunk.at("error");
        } else if (chunk.contains("keep_alive")) {  // from a router's model
            is_pinged = true;
        } else if (chunk.is_object()) {             // a crash can leave half a line before its error
            translator->read(std::move(chunk));
        }
    }
}

server_http_res_ptr json_response(const json & body, int status) {
    auto response    = std::make_unique<server_http_res>();
    response->status = status;
    response->data   = body.dump_safe();
    return response;
}

server_http_res_ptr json_line(const json & body) {
    server_http_res_ptr response = json_response(body);
    response->data += "\n";
    return response;
}

void warn_of(const std::set<std::string> & left_out, server_http_res & response) {
    if (!left_out.empty()) {
        std::string names = string_join(std::vector<std::string>(left_out.begin(), left_out.end()), ", ");
        names.erase(std::remove_if(names.begin(), names.end(), [](char c) { return c < ' ' || c > '~'; }), names.end());
        names = names.substr(0, 1000);  // clients refuse a long header
        LOG_WRN("left out of a request, as this server cannot use it: %s\n", names.c_str());
        response.headers["X-Dspark-Left-Out"] = names;
    }
}

}  // namespace dspark::apis
