// Keeps the order of arrival across a router's models. Stock makes room for another model only once a loaded one is
// idle, and goes on giving that one new requests.
#pragma once

#include "server-models.h"

#include <algorithm>
#include <list>
#include <thread>

namespace dspark {

// A request's place in line, and then its hold on its model, which lasts until the proxy has its own.
class router_turn {
  public:
    router_turn(server_models & models, const std::string & name) : models(models), name(name) {}

    router_turn(const router_turn &)             = delete;
    router_turn & operator=(const router_turn &) = delete;

    ~router_turn() {
        std::unique_lock<std::mutex> lock(models.mutex);
        leave_line();
        const auto model = models.mapping.find(name);
        if (is_holding && model != models.mapping.end() && model->second.req_count > 0) {
            model->second.req_count--;
            models.sched->tick(lock);
        }
    }

    // As server_models::ensure_model_ready(), after the requests that came first.
    bool wait(const server_http_req & req, const std::function<bool()> & should_stop) {
        std::unique_lock<std::mutex> lock(models.mutex);
        if (!is_about_others(req) || !has_room(name)) {
            line.push_back(this);
        }
        bool has_waited = false, is_after_load = false;
        for (; is_held_up(); has_waited = true) {
            if (should_stop && should_stop()) {
                throw std::runtime_error("request cancelled while waiting for model name=" + name);
            }
            is_after_load |= !is_ready();
            models.cv.wait_for(lock, std::chrono::milliseconds(200));
        }
        if (is_after_load || !is_ready()) {
            lock.unlock();
            // Requests that one load lets go would race each other to the model, which never says when it has one.
            std::this_thread::sleep_for(std::chrono::milliseconds(is_after_load ? 20 : 0));
            has_waited |= models.ensure_model_ready(name, should_stop);
            lock.lock();
        }
        if (has_room(name)) {
            models.mapping.at(name).req_count++;
            is_holding = true;
        }
        leave_line();
        return has_waited;
    }

  private:
    // These report on the running requests or steer them, and are answered at once.
    static bool is_about_others(const server_http_req & req) {
        return req.body.empty() || string_ends_with(req.path, "/control");
    }

    // It is loaded, or on its way.
    bool has_room(const std::string & model) const {
        const auto found = models.mapping.find(model);
        return found != models.mapping.end() && found->second.meta.is_running() && !models.stopping_models.count(model);
    }

    bool is_ready() const { return has_room(name) && models.mapping.at(name).meta.is_ready_or_sleep(); }

    // Two models that both have room take nothing from each other.
    bool is_held_up() const {
        const auto place = std::find(line.begin(), line.end(), this);
        return place != line.end() && std::any_of(line.begin(), place, [&](const router_turn * older) {
                   return older->name == name || !has_room(older->name) || !has_room(name);
               });
    }

    void leave_line() {
        line.remove(this);
        models.cv.notify_all();
    }

    static inline std::list<const router_turn *> line;  // under models.mutex

    server_models &   models;
    const std::string name;
    bool              is_holding = false;
};

}  // namespace dspark
