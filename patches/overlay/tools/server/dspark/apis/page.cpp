#include "page.h"

#include "common.h"
#include "dspark/apis/shared/inner-server.h"

#include <filesystem>

namespace dspark::apis {

namespace {

std::string html_escaped(std::string text) {
    string_replace_all(text, "&", "&amp;");
    string_replace_all(text, "<", "&lt;");
    return text;
}

std::string shell_word(std::string word) {
    const auto is_plain = [](unsigned char c) {
        return std::isalnum(c) || std::string_view("/._-:").find(c) != std::string_view::npos;
    };
    if (std::all_of(word.begin(), word.end(), is_plain)) {
        return word;
    }
#ifdef _WIN32
    return '"' + word + '"';
#else
    string_replace_all(word, "'", R"('\'')");
    return "'" + word + "'";
#endif
}

// A user's own GGUF file is served under its name, which `dspark serve` would not find it by.
std::string argument_of(const served_model & model) {
    const bool is_own_file = std::filesystem::u8path(model.path).stem() == std::filesystem::u8path(model.name);
    return !model.argument.empty() ? model.argument : is_own_file ? model.path : model.name;
}

}  // namespace

std::string start_page(const std::string &               url,
                       int                               port,
                       const std::vector<served_model> & models,
                       const std::string &               reason) {
    std::string listed;
    std::string command = "dspark serve --ui --port " + std::to_string(port) + (models.empty() ? " MODEL" : "");
    for (const served_model & model : models) {
        listed += "<li><code>" + html_escaped(model.name) + "</code></li>";
        command += " " + shell_word(argument_of(model));
    }
    const std::string base = html_escaped(url);
    return R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>dspark</title>
<link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark }
body { font: 1rem/1.5 system-ui, sans-serif; max-width: 38rem; margin: 3rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin-top: 2rem }
th { font-weight: normal; text-align: left; padding-right: 1.5rem }
</style>
<h1>dspark is running</h1>
<h2>The URL for your app</h2>
<table>
<tr><th>OpenAI's API<td><code>)" +
           base + R"(/v1</code>
<tr><th>Anthropic's and Ollama's<td><code>)" +
           base + R"(</code>
</table>
<h2>Models</h2>
)" + (reason.empty() ? "<ul>" + listed + "</ul>" : "<p>" + html_escaped(reason) + "</p>") +
           R"(
<h2>To chat here</h2>
<p>Stop the server, and start it again with this command and any other options that you gave it.</p>
<p><code>)" +
           html_escaped(command) + R"(</code></p>
<p>That builds llama.cpp's chat app once, with your Node.js, and serves it in place of this page.</p>
</html>
)";
}

std::unordered_set<std::string> app_routes(const common_params & params) {
    namespace fs                           = std::filesystem;
    const fs::path                  folder = fs::u8path(params.public_path);
    std::unordered_set<std::string> routes;
    std::error_code                 ignored;
    if (params.ui && !folder.empty() && fs::is_directory(folder / "_app" / "immutable", ignored)) {
        for (const auto & entry : fs::recursive_directory_iterator(folder, ignored)) {
            const auto name = entry.path().lexically_relative(folder).generic_u8string();
            routes.insert(params.api_prefix + "/" + std::string(name.begin(), name.end()));
        }
    }
    return routes;
}

}  // namespace dspark::apis
