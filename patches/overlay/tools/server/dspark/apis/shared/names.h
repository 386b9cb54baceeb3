// Which model a request's name means.
#pragma once

#include "common.h"

#include <algorithm>

namespace dspark::apis {

inline std::string without_latest(const std::string & name) {
    return string_ends_with(name, ":latest") ? name.substr(0, name.rfind(':')) : name;
}

// A served name has '_' for the colon of one such as owner/name:Q4_K_M.
inline std::string loosely(const std::string & name) {
    std::string plain = without_latest(name);
    std::transform(plain.begin(), plain.end(), plain.begin(),
                   [](unsigned char c) { return c == ':' ? '_' : std::tolower(c); });
    return plain;
}

// Searches a map by name, with or without Ollama's ":latest". Case counts only where it tells two models apart.
template <typename map> auto find_by_name(map & models, const std::string & name) {
    for (const std::string & exact : { name, without_latest(name) }) {
        if (const auto found = models.find(exact); found != models.end()) {
            return found;
        }
    }
    return std::find_if(models.begin(), models.end(),
                        [&](const auto & model) { return loosely(model.first) == loosely(name); });
}

}  // namespace dspark::apis
