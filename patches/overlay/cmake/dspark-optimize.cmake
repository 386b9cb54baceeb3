# Users wait for this build. Most of its time goes to parsing the same headers over and over, and to optimising code that
# runs once per request, or never. The last -O flag wins.
if (MSVC OR NOT CMAKE_BUILD_TYPE STREQUAL "Release" OR NOT TARGET llama-server)
    return()
endif()

# Compiles the sources whose paths match as one file, at this level.
function(dspark_group target name level pattern)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    string(REPLACE ${folder}/ "" sources "${sources}")
    list(FILTER sources INCLUDE REGEX "^(${pattern})\\.cpp$")
    list(TRANSFORM sources PREPEND ${folder}/)
    set_source_files_properties(${sources} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${name} SKIP_UNITY_BUILD_INCLUSION OFF)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

    get_target_property(output ${target} BINARY_DIR)
    set_source_files_properties(${output}/CMakeFiles/${target}.dir/Unity/unity_${name}_cxx.cxx TARGET_DIRECTORY ${target}
                                PROPERTIES COMPILE_OPTIONS ${level})
endfunction()

foreach (target llama llama-common server-context llama-server-impl cpp-httplib)
    target_compile_options(${target} PRIVATE -O1)
endforeach()
foreach (target mtmd llama-imatrix llama-quantize-impl)
    target_compile_options(${target} PRIVATE -O0)
endforeach()

# A later group takes its files from an earlier one.
dspark_group(llama             own    -O1 "dspark/.*")
dspark_group(llama-common      drafts -O2 "dspark/.*")
dspark_group(server-context    own    -O1 "dspark/.*")
dspark_group(llama-server-impl apis   -O1 "dspark/.*")

# These walk the vocabulary or the context, for every token or at every start.
dspark_group(llama        step     -O2 "llama-(batch|context|graph|kv-cache)")
dspark_group(llama        sampler  -O3 "llama-sampler")
dspark_group(llama        sketch   -O3 "dspark/draft/(shortlist|sketch)")
dspark_group(llama        vocab    -O2 "llama-vocab")
dspark_group(llama        words    -O2 "dspark/tokenizer/.*")
dspark_group(llama        grammar  -O2 "dspark/grammar/.*")
dspark_group(llama-common draws    -O3 "dspark/(sampling/.*|draft/markov-chain)")
dspark_group(llama-common sampling -O3 "sampling|reasoning-budget|ngram-map")

dspark_group(llama             memory   -O1 "llama-(kv-cache-.*|memory.*)")
dspark_group(llama             misc     -O1 "llama(-adapter|-arch|-chat|-cparams|-hparams|-impl|-io|-mmap|-model-saver|-moe-cache|-quant)?")
dspark_group(llama-common      chat     -O1 "chat-.*|peg-parser|json-schema.*|trie|unicode")
dspark_group(llama-common      schemas  -O1 "dspark/(chat|pattern|schema)/.*")
dspark_group(llama-common      jinja    -O1 "jinja/.*")
dspark_group(llama-common      rounds   -O1 "common|log|speculative|ngram-mod")
dspark_group(server-context    requests -O1 "server-(chat|common|queue|schema|slot-sched|stream|task)")

# These run once, or only describe a graph.
dspark_group(llama             model   -Og "llama-model")
foreach (letters a-f g-l m-z)  # apart, since some repeat each other's static names
    dspark_group(llama models${letters} -O0 "models/[${letters}].*")
endforeach()
dspark_group(llama-common      parsers -O0 "parsers/.*")
dspark_group(llama-common      setup   -O0 "arg|preset|download|hf-cache|file-lock|fit|console|debug|imatrix-loader|dspark/options/.*|subproc|llguidance|ngram-cache")
dspark_group(server-context    unused  -O0 "server-(decision|realtime|tools|mcp)")
dspark_group(llama-server-impl routes  -O0 "server(-.*)?")
dspark_group(mtmd              core    -O0 "mtmd(-audio|-graph|-image|-model|-subcontext)?")
dspark_group(mtmd              models  -O0 "models/.*")

# Or one library's unoptimised copy of a template could stand in for another's.
include(CheckLinkerFlag)
check_linker_flag(CXX LINKER:-Bsymbolic-functions DSPARK_BINDS_LOCALLY)
if (CMAKE_SYSTEM_NAME STREQUAL "Linux" AND BUILD_SHARED_LIBS AND DSPARK_BINDS_LOCALLY)
    foreach (target llama llama-common)
        target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
    endforeach()
endif()
