#include "dspark-args.h"

#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#ifdef _WIN32
#    include <io.h>
#else
#    include <unistd.h>
#endif

static int at_least(int value, int lowest) {
    if (value < lowest) {
        throw std::invalid_argument(string_format("must be at least %d", lowest));
    }
    return value;
}

static void set_length(common_params & params, const std::string & value) {
    if (value == "auto") {
        params.speculative.dspark.length = common_params_dspark::LENGTH_AUTO;
    } else if (value.size() == 1 && value[0] >= '0' && value[0] <= '0' + common_params_dspark::LENGTH_MAX) {
        params.speculative.dspark.length = value[0] - '0';
    } else {
        throw std::invalid_argument("must be 'auto' or a number from 0 to 7");
    }
    params.speculative.draft.n_max = common_params_dspark::LENGTH_MAX;
}

// A pipe closes however its writer ends, so this covers SIGKILL too, on every system.
static void exit_with_stdin(common_params &) {
    std::thread([] {
        // not stdio, whose lock would keep exit() waiting
        char byte;
        for (auto n = read(0, &byte, 1); n > 0 || (n < 0 && errno == EINTR); n = read(0, &byte, 1)) {
        }
        std::_Exit(0);
    }).detach();
}

std::vector<common_arg> dspark_args(const common_params_dspark & defaults) {
    std::vector<common_arg> args = {
        common_arg({ "--draft-length" }, "auto|N",
                   "tokens of a DSpark draft to verify each round: 0 to 7, or what measures fastest (default: auto); "
                   "also raises --spec-draft-n-max to 7",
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
    return args;
}
