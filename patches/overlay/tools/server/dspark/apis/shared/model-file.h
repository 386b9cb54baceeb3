// What a model's GGUF file says about it, which a router must know without loading the model.
#pragma once

#include "fields.h"

#include <ctime>

namespace dspark::apis {

struct model_file {
    json        fields      = json::object();  // all but the lists
    uint64_t    n_bytes     = 0;
    int64_t     n_weights   = 0;
    std::time_t modified    = 0;
    std::string fingerprint = std::string(64, '0');  // of its path, size and time

    bool has_classifier = false;

    std::string architecture() const { return fields.value("general.architecture", ""); }

    json model_field(const std::string & name) const { return fields.value(architecture() + "." + name, json()); }

    bool is_embedding_model() const;
    bool pools_by_rank() const;
    bool template_mentions(const char * word) const;
};

// Read once. A file that cannot be read gives no fields.
model_file read_model_file(const std::string & path);

}  // namespace dspark::apis
