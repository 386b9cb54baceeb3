// Runs a signal's handler on a thread of its own. The server's takes the task queue's lock, which the interrupted
// thread often holds while it generates. Windows uses such a thread already.
#pragma once

#ifndef _WIN32
#    include <fcntl.h>
#    include <unistd.h>

#    include <cerrno>
#    include <thread>
#endif

namespace dspark {

using signal_function = void (*)(int);

// The handler to install in place of this one.
inline signal_function relayed_to_thread(signal_function handler) {
#ifdef _WIN32
    return handler;
#else
    static int ends[2];
    if (pipe(ends) != 0) {
        return handler;
    }
    for (const int end : ends) {
        fcntl(end, F_SETFD, FD_CLOEXEC);
    }
    std::thread([handler] {
        for (char number;;) {
            if (read(ends[0], &number, 1) == 1) {
                handler(number);
            } else if (errno != EINTR) {
                return;
            }
        }
    }).detach();
    return [](int signal) {
        const int                   saved   = errno;
        const char                  number  = signal;
        [[maybe_unused]] const auto written = write(ends[1], &number, 1);
        errno                               = saved;
    };
#endif
}

}  // namespace dspark
