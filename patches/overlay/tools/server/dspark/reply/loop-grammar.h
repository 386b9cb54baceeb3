// Asks a grammar whether it requires a repetition.
#pragma once

#include "common.h"

namespace dspark {

// A grammar requires repeats if they open a way, such as the bracket after an array's `minItems`. A maximum only closes
// ways. What opens during the first `n_usual` repeats does not count, as a grammar of pairs does that for ever.
//
// Returns a count that is enough and at most twice too high, or 0 if `most` repeats open no way. It moves the grammar on,
// which may be null.
int required_repeats(llama_sampler *      grammar,
                     const llama_vocab *  vocab,
                     const llama_tokens & passage,
                     int                  n_usual,
                     int                  most);

}  // namespace dspark
