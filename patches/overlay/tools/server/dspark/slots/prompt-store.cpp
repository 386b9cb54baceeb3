#include "prompt-store.h"

#include "hash/xxhash/xxhash.h"
#include "log.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <fstream>
#include <random>
#include <regex>
#include <sstream>

namespace dspark {

namespace fs = std::filesystem;

namespace {

constexpr char FORMAT[]   = "dspark-prompt 2 ";
constexpr char FORMAT_1[] = "dspark-prompt 1 ";  // had no checksum

struct trailer {
    uint64_t state_bytes;
    uint64_t n_tokens;
    char     format[16];
    char     key[16];

    bool has_format(const char * name) const { return std::memcmp(format, name, sizeof(format)) == 0; }

    // The checksum covers these, and follows them.
    uint64_t content_bytes() const { return state_bytes + n_tokens * sizeof(llama_token); }
};

// All that decides the values in a slot's state.
std::string key_of(const common_params & params) {
    std::ostringstream text;
    for (const std::string & name : { params.model.path, params.speculative.draft.mparams.path }) {
        std::error_code ignored;
        const fs::path  file = fs::u8path(name);
        if (!name.empty()) {
            text << fs::weakly_canonical(file, ignored).u8string() << ' ' << fs::file_size(file, ignored) << ' '
                 << static_cast<int64_t>(fs::last_write_time(file, ignored).time_since_epoch().count()) << ' ';
        }
    }
    for (const double setting : std::initializer_list<double>{
             double(params.cache_type_k), double(params.cache_type_v), double(params.flash_attn_type),
             double(params.swa_full), double(params.rope_scaling_type), params.rope_freq_base, params.rope_freq_scale,
             params.yarn_ext_factor, params.yarn_attn_factor, params.yarn_beta_fast, params.yarn_beta_slow,
             double(params.yarn_orig_ctx), double(params.speculative.dspark.window) }) {
        text << setting << ' ';
    }
    for (ggml_backend_dev_t device : params.devices) {  // each rounds in its own way
        text << (device ? ggml_backend_dev_name(device) : "");
    }
    uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, as std::hash may differ between builds
    for (const unsigned char byte : text.str()) {
        hash = (hash ^ byte) * 0x100000001b3;
    }
    return string_format("%016" PRIx64, hash);
}

// Whatever the last bytes hold.
trailer last_bytes(std::ifstream & in) {
    trailer end = {};
    in.seekg(-static_cast<std::streamoff>(sizeof(end)), std::ios::end);
    in.read(reinterpret_cast<char *>(&end), sizeof(end));
    return end;
}

// Leaves the stream at the tokens.
std::optional<trailer> read_trailer(std::ifstream & in) {
    const trailer  end  = last_bytes(in);
    const uint64_t size = in.tellg();
    if (!in || !end.has_format(FORMAT) || end.state_bytes > size || end.n_tokens > size ||
        end.content_bytes() + sizeof(uint64_t) + sizeof(end) != size) {
        return {};
    }
    in.seekg(end.state_bytes);
    return end;
}

// Of the stream's first bytes, which it is left after.
uint64_t checksum_of(std::ifstream & in, uint64_t n_bytes) {
    const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
    XXH3_64bits_reset(state.get());

    std::vector<char> buffer(1 << 18);
    for (in.seekg(0); n_bytes > 0 && in.read(buffer.data(), std::min<uint64_t>(buffer.size(), n_bytes));) {
        XXH3_64bits_update(state.get(), buffer.data(), in.gcount());
        n_bytes -= in.gcount();
    }
    return XXH3_64bits_digest(state.get());
}

bool is_intact(const fs::path & file) {
    std::ifstream in(file, std::ios::binary);
    const auto    end = read_trailer(in);
    if (!end) {
        return false;
    }
    const uint64_t found  = checksum_of(in, end->content_bytes());
    uint64_t       stored = 0;
    return in.read(reinterpret_cast<char *>(&stored), sizeof(stored)) && stored == found;
}

// Whatever else is in the folder is left alone.
std::vector<fs::path> our_files(const fs::path & folder) {
    static const std::regex ours("[0-9a-f]{16}-[0-9a-f]{16}\\.(prompt|partial)");

    std::vector<fs::path> files;
    std::error_code       error;
    for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
        if (std::regex_match(it->path().filename().u8string(), ours)) {
            files.push_back(it->path());
        }
    }
    return files;
}

void touch(const fs::path & file) {
    std::error_code ignored;
    fs::last_write_time(file, fs::file_time_type::clock::now(), ignored);
}

}  // namespace

prompt_store::prompt_store(const common_params & params) :
    max_bytes(static_cast<uintmax_t>(params.dspark.prompt_dir_mib) << 20),
    key(key_of(params)) {
    // these change the state in ways that the key does not cover
    if (max_bytes > 0 && params.lora_adapters.empty() && params.control_vectors.empty() &&
        params.kv_overrides.empty() && params.mmproj.path.empty()) {
        folder = fs::u8path(params.dspark.prompt_dir);
    }
}

bool prompt_store::stamp(const path & file, const llama_tokens & tokens) const {
    std::error_code error;
    trailer         end = { fs::file_size(file, error), tokens.size(), {}, {} };
    std::memcpy(end.format, FORMAT, sizeof(end.format));
    key.copy(end.key, sizeof(end.key));

    std::ofstream out(file, std::ios::binary | std::ios::app);
    out.write(reinterpret_cast<const char *>(tokens.data()), tokens.size() * sizeof(llama_token));
    out.flush();

    std::ifstream  in(file, std::ios::binary);
    const uint64_t checksum = checksum_of(in, end.content_bytes());
    out.write(reinterpret_cast<const char *>(&checksum), sizeof(checksum));
    out.write(reinterpret_cast<const char *>(&end), sizeof(end));
    return !error && in && out.flush();
}

void prompt_store::check(const path & file) const {
    std::ifstream in(file, std::ios::binary);
    const trailer end = last_bytes(in);
    if ((end.has_format(FORMAT) || end.has_format(FORMAT_1)) && std::string(end.key, sizeof(end.key)) != key) {
        throw std::runtime_error("it was saved with another model or other cache settings");
    }
    if (end.has_format(FORMAT) && !is_intact(file)) {
        throw std::runtime_error("the file is damaged; send the prompt again, and save it anew");
    }
}

std::vector<prompt_store::entry> prompt_store::entries(const llama_tokens & tokens) const {
    std::vector<entry> found;
    for (const path & file : our_files(folder)) {
        if (file.extension() != ".prompt" || file.filename().u8string().rfind(key, 0) != 0) {
            continue;
        }
        std::ifstream in(file, std::ios::binary);
        const auto    end = read_trailer(in);
        llama_tokens  kept(end ? end->n_tokens : 0);
        if (end && in.read(reinterpret_cast<char *>(kept.data()), kept.size() * sizeof(llama_token))) {
            const size_t n_shared =
                std::mismatch(kept.begin(), kept.end(), tokens.begin(), tokens.end()).first - kept.begin();
            found.push_back({ file, std::move(kept), n_shared });
        }
    }
    return found;
}

std::optional<prompt_store::entry> prompt_store::find(const llama_tokens & tokens, size_t n_wanted) const {
    std::vector<entry> found = entries(tokens);
    std::sort(found.begin(), found.end(), [](const entry & a, const entry & b) { return a.n_shared > b.n_shared; });
    for (const entry & candidate : found) {
        if (candidate.n_shared < n_wanted) {
            break;
        }
        if (is_intact(candidate.file)) {
            touch(candidate.file);
            return candidate;
        }
        std::error_code ignored;
        if (fs::remove(candidate.file, ignored)) {
            LOG_WRN("deleted the damaged prompt file '%s'\n", candidate.file.u8string().c_str());
        }
    }
    return {};
}

void prompt_store::keep(const llama_tokens & tokens, const std::function<bool(const std::string &)> & write) const {
    if (find(tokens, tokens.size())) {
        return;
    }
    std::random_device random;
    const std::string  name    = string_format("%s-%08x%08x", key.c_str(), random(), random());
    const path         partial = folder / (name + ".partial");

    std::error_code ignored;
    try {
        if (fs::create_directories(folder) || our_files(folder).empty()) {
            fs::permissions(folder, fs::perms::owner_all, ignored);
        }
        std::ofstream{ partial };
        fs::permissions(partial, fs::perms::owner_read | fs::perms::owner_write);
        if (!write(partial.u8string()) || !stamp(partial, tokens)) {
            throw std::runtime_error("writing failed; is the disk full?");
        }
        if (fs::file_size(partial) > max_bytes) {
            throw std::runtime_error("it is larger than --prompt-dir-size");
        }
        for (const entry & older : entries(tokens)) {
            if (older.n_shared == older.tokens.size()) {
                fs::remove(older.file, ignored);
            }
        }
        touch(partial);  // by the same clock as every other use
        fs::rename(partial, folder / (name + ".prompt"));
    } catch (const std::exception & error) {
        LOG_WRN("could not keep a prompt in '%s': %s\n", folder.u8string().c_str(), error.what());
        fs::remove(partial, ignored);
    }
    trim();
}

void prompt_store::trim() const {
    std::error_code                                  error;
    std::vector<std::pair<fs::file_time_type, path>> files;
    for (const path & file : our_files(folder)) {
        files.emplace_back(fs::last_write_time(file, error), file);
    }
    std::sort(files.rbegin(), files.rend());

    uintmax_t total = 0;
    for (const auto & [used, file] : files) {
        const uintmax_t size = fs::file_size(file, error);
        if (!error && (total += size) > max_bytes) {
            fs::remove(file, error);
        }
    }
}

}  // namespace dspark
