// Has the tasks that llama.cpp has put off start in the order of their arrival. Its own order lets a large one starve.
#pragma once

#include "server-queue.h"

namespace dspark {

class waiting_line {
  public:
    using task_test = std::function<bool(const server_task &)>;

    waiting_line(server_queue & queue, task_test is_in_line) : queue(queue), is_in_line(std::move(is_in_line)) {}

    bool has_older(const server_task & task) const {
        const std::lock_guard lock(queue.mutex_tasks);
        const auto            found = first();
        return found != queue.queue_tasks_deferred.end() && found->id < task.id;
    }

    // Only the first in line, so that nothing passes it.
    void wake_first(const task_test & can_start) const {
        const std::lock_guard lock(queue.mutex_tasks);
        if (const auto found = first(); found != queue.queue_tasks_deferred.end() && can_start(*found)) {
            queue.queue_tasks.push_front(std::move(*found));
            queue.queue_tasks_deferred.erase(found);
            queue.time_last_task = ggml_time_ms();
        }
    }

  private:
    std::deque<server_task>::iterator first() const {
        auto & waiting = queue.queue_tasks_deferred;
        auto   oldest  = waiting.end();
        for (auto task = waiting.begin(); task != waiting.end(); ++task) {
            oldest = (oldest == waiting.end() || task->id < oldest->id) && is_in_line(*task) ? task : oldest;
        }
        return oldest;
    }

    server_queue &  queue;
    const task_test is_in_line;
};

}  // namespace dspark
