// The scheduler behind a C interface, for test_scheduler.py.
#include "dspark-scheduler.h"

#include <cstring>
#include <sstream>

struct session {
    dspark_scheduler             scheduler{ 7 };
    dspark_load                  load;
    std::vector<dspark_proposal> proposals;
    std::string                  text;
};

extern "C" {

session * create() {
    return new session;
}

int plan(session * s, int n_requests, int depth) {
    s->load = { n_requests, depth };
    s->proposals.clear();
    return s->scheduler.plan(s->load);
}

// `confidences` is [request][row].
int choose(session * s, const float * confidences, int n_rows, double draft_seconds) {
    s->proposals.resize(s->load.n_requests);
    for (dspark_proposal & proposal : s->proposals) {
        for (int row = 0; row < n_rows; ++row) {
            proposal.evidence.push_back({ *confidences++, 0.0f });
        }
    }
    s->scheduler.costs.record_draft(s->load, draft_seconds);
    return s->scheduler.choose(s->proposals);
}

void finish(session * s, int length, const int * accepted, double step_seconds) {
    s->scheduler.costs.record_step(s->load, length, step_seconds);
    for (dspark_proposal & proposal : s->proposals) {
        proposal.n_verified = length;
        proposal.n_accepted = *accepted++;
    }
    if (!s->proposals.empty()) {
        s->scheduler.finish(s->proposals);
    }
}

double step_cost(session * s, int n_requests, int depth, int length) {
    return s->scheduler.costs.step({ n_requests, depth }, length);
}

const char * write_costs(session * s) {
    std::ostringstream out;
    s->scheduler.costs.write(out);
    return (s->text = out.str()).c_str();
}

int read_costs(session * s, const char * text) {
    std::istringstream in(text);
    return s->scheduler.costs.read(in);
}
}
