// Keeps waiting tasks in the order of their arrival. Included in server_queue.

using task_test = std::function<bool(const server_task &)>;

// A task that was woken in vain goes back to its place.
void insert_deferred(server_task && task) {
    const auto place = std::upper_bound(queue_tasks_deferred.begin(), queue_tasks_deferred.end(), task.id,
                                        [](int id, const server_task & other) { return id < other.id; });
    queue_tasks_deferred.insert(place, std::move(task));
}

bool has_older_deferred(const server_task & task, const task_test & is_in_line) {
    std::unique_lock<std::mutex> lock(mutex_tasks);
    const auto first = std::find_if(queue_tasks_deferred.begin(), queue_tasks_deferred.end(), is_in_line);
    return first != queue_tasks_deferred.end() && first->id < task.id;
}

// Only the first in line, so that nothing passes it.
void wake_deferred(const task_test & is_in_line, const task_test & can_start) {
    std::unique_lock<std::mutex> lock(mutex_tasks);
    const auto first = std::find_if(queue_tasks_deferred.begin(), queue_tasks_deferred.end(), is_in_line);
    if (first != queue_tasks_deferred.end() && can_start(*first)) {
        queue_tasks.push_front(std::move(*first));
        queue_tasks_deferred.erase(first);
        time_last_task = ggml_time_ms();
    }
}
