#include "flags.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#ifdef _WIN32
#    define NOMINMAX
#    include <io.h>
#    include <windows.h>
#else
#    include <poll.h>
#    include <unistd.h>
#endif

namespace dspark {

static int at_least(int value, int lowest) {
    if (value < lowest) {
        throw std::invalid_argument(string_format("must be at least %d", lowest));
    }
    return value;
}

static void set_length(common_params & params, const std::string & value) {
    if (value == "auto") {
        params.speculative.dspark.length = draft_params::LENGTH_AUTO;
    } else if (value.size() == 1 && value[0] >= '0' && value[0] <= '0' + draft_params::LENGTH_MAX) {
        params.speculative.dspark.length = value[0] - '0';
    } else {
        throw std::invalid_argument("must be 'auto' or a number from 0 to 7");
    }
    params.speculative.draft.n_max         = draft_params::LENGTH_MAX;
    params.speculative.dspark.is_scheduled = true;
}

static void wait_until_stdin_closes() {
#ifdef _WIN32
    // a thread that is blocked in read() can hang a DLL that loads later
    if (HANDLE input = GetStdHandle(STD_INPUT_HANDLE); GetFileType(input) == FILE_TYPE_PIPE) {
        while (PeekNamedPipe(input, nullptr, 0, nullptr, nullptr, nullptr)) {
            Sleep(100);
        }
        // any other error means that this kind of pipe cannot be peeked at
        if (GetLastError() == ERROR_BROKEN_PIPE) {
            return;
        }
    }
#else
    // a router's child gets its commands there, which must stay unread
    if (std::getenv("LLAMA_SERVER_ROUTER_PORT")) {
        pollfd input = { 0, POLLHUP, 0 };
        while (poll(&input, 1, -1) < 0 && errno == EINTR) {
        }
        return;
    }
#endif
    // not stdio, whose lock would keep exit() waiting
    char byte;
    for (auto n = read(0, &byte, 1); n > 0 || (n < 0 && errno == EINTR); n = read(0, &byte, 1)) {
    }
}

// A pipe closes however its writer ends, so this covers SIGKILL too, on every system.
static void exit_with_stdin(common_params &) {
    std::thread([] {
        wait_until_stdin_closes();
        std::_Exit(0);
    }).detach();
}

// The CPU backend is a library of its own, which no setting of ours reaches in another way.
static void set_least_threads(common_params &, int value) {
    const std::string text = std::to_string(at_least(value, 1));
#ifdef _WIN32
    _putenv_s("DSPARK_THREADS_MIN", text.c_str());
#else
    setenv("DSPARK_THREADS_MIN", text.c_str(), 1);
#endif
}

static served_model_flags & model_flags() {
    static served_model_flags flags;
    return flags;
}

const served_model_flags & given_model_flags() {
    return model_flags();
}

static void set_chat_defaults(common_params &, const std::string & text) {
    const common_json defaults = common_json::parse_no_throw(text);
    if (!defaults.is_object()) {
        throw std::invalid_argument("must be a JSON object");
    }
    for (const auto & [key, value] : defaults.items()) {
        if (!(key == "system" && value.is_string()) && !(key == "schema" && value.is_object())) {
            throw std::invalid_argument("cannot use its '" + key +
                                        "': it may have a 'system' that is a string and a 'schema' that is an object");
        }
    }
    model_flags().chat_defaults = defaults;
}

static std::vector<common_arg> server_args() {
    return {
        common_arg({ "--threads-min" }, "N",
                   "let the CPU use as few as N of its threads, where that measures faster (default: always all)",
                   set_least_threads),
        common_arg({ "--prompt-dir" }, "DIR", "folder that keeps the state of prompts between runs (default: none)",
                   [](common_params & params, const std::string & value) { params.dspark.prompt_dir = value; }),
        common_arg({ "--prompt-dir-size" }, "MIB",
                   string_format("total size of the kept prompts (default: %d)", server_params{}.prompt_dir_mib),
                   [](common_params & params, int value) { params.dspark.prompt_dir_mib    = at_least(value, 0); }),
        common_arg({ "--max-body" }, "MIB", "largest request body (default: 0, llama.cpp's own limit)",
                   [](common_params & params, int value) { params.dspark.max_body_mib      = at_least(value, 0); }),
        common_arg({ "--max-queue" }, "N", "completions that may wait for a slot (default: 0, any number)",
                   [](common_params & params, int value) { params.dspark.max_queue         = at_least(value, 0); }),
        common_arg({ "--loop-limit" }, "N",
                   "end a reply that has repeated itself exactly for N tokens (default: 0, never)",
                   [](common_params & params, int value) { params.dspark.loop_limit        = at_least(value, 0); }),
        common_arg({ "--models-fixed" }, "as a router, serve the presets alone, and neither download nor delete models",
                   [](common_params & params) { params.dspark.models_fixed                 = true; }),
        common_arg({ "--chat-defaults" }, "JSON",
                   "an object whose \"system\" text and \"schema\" go to chat requests that have none (default: none)",
                   set_chat_defaults),
        common_arg({ "--model-argument" }, "TEXT",
                   "what to give `dspark serve` for this model, shown on the start page",
                   [](common_params &, const std::string & value) { model_flags().argument = value; }),
    };
}

std::vector<common_arg> own_flags(const draft_params & defaults) {
    std::vector<common_arg> args = {
        common_arg({ "--draft-length" }, "auto|N",
                   "tokens of a DSpark draft to verify each round: 0 to 7, or what measures fastest (default: auto); "
                   "also raises --spec-draft-n-max to 7, and with auto lets copied text go to 47",
                   set_length),
        common_arg({ "--draft-window" }, "N",
                   string_format("latest tokens that a DSpark draft sees (default: %d)", defaults.window),
                   [](common_params & params, int value) { params.speculative.dspark.window = at_least(value, 16); }),
        common_arg(
            { "--draft-candidates" }, "N",
            string_format("leading tokens per position that get a Markov term, 0 for all (default: %d)",
                          defaults.candidates),
            [](common_params & params, int value) { params.speculative.dspark.candidates    = at_least(value, 0); }),
        common_arg(
            { "--draft-costs" }, "FILE", "file that keeps the measured step costs between runs (default: none)",
            [](common_params & params, const std::string & value) { params.speculative.dspark.costs_path = value; }),
        common_arg({ "--exit-with-stdin" }, "exit when standard input closes, so as not to outlive the parent process",
                   exit_with_stdin),
    };
    for (common_arg & arg : args) {
        arg.set_spec().set_examples({ LLAMA_EXAMPLE_SERVER, LLAMA_EXAMPLE_CLI });
    }
    for (common_arg & arg : server_args()) {
        args.push_back(arg.set_examples({ LLAMA_EXAMPLE_SERVER }));
    }
    return args;
}

std::vector<std::string> usable_api_keys(const std::vector<std::string> & keys) {
    std::vector<std::string> usable;
    for (const std::string & key : keys) {
        if (const std::string stripped = string_strip(key); !stripped.empty()) {
            usable.push_back(stripped);
        }
    }
    if (usable.empty()) {
        throw std::invalid_argument("it gives no key, and the server would be open to anyone");
    }
    return usable;
}

std::vector<std::string> read_api_keys(const std::string & path) {
    std::ifstream file(std::filesystem::u8path(path));
    if (!file) {
        throw std::runtime_error("failed to open file '" + path + "'");
    }
    std::vector<std::string> keys;
    for (std::string line; std::getline(file, line);) {
        // A key is ASCII, so in UTF-16 it differs only by zero bytes and the byte-order mark.
        line.erase(std::remove(line.begin(), line.end(), '\0'), line.end());
        line = string_strip(line.erase(0, line.find_first_not_of("\xEF\xBB\xBF\xFE\xFF")));
        if (line[0] != '#') {
            keys.push_back(line);
        }
    }
    return keys;
}

}  // namespace dspark
