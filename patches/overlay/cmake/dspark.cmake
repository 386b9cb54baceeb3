# Adds our code to llama.cpp's targets, once they all exist. Sources are found by their folders, so a new one needs no edit.

# The patterns are relative to the folder `root`.
function(dspark_add_sources target root)
    if (TARGET ${target})
        list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/${root}/)
        file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
        target_sources(${target} PRIVATE ${sources})
        set_source_files_properties(${sources} TARGET_DIRECTORY ${target} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
endfunction()

dspark_add_sources(ggml-base ggml/src "ggml-dspark*.cpp")
dspark_add_sources(ggml-cuda ggml/src "dspark-gpu/*.cpp")
dspark_add_sources(ggml-hip  ggml/src "dspark-gpu/*.cpp")

get_directory_property(cpu_variants DIRECTORY ggml/src BUILDSYSTEM_TARGETS)
list(FILTER cpu_variants INCLUDE REGEX "^ggml-cpu")
list(FILTER cpu_variants EXCLUDE REGEX "-feats$")
foreach (variant ${cpu_variants})
    dspark_add_sources(${variant} ggml/src "ggml-cpu/dspark/*.cpp")
    # GCC does not align AVX spills on Windows (its bug 54412).
    if (MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
        target_compile_options(${variant} PRIVATE -Wa,-muse-unaligned-vector-move)
    endif()
endforeach()

dspark_add_sources(llama             src          "dspark/*.cpp")
dspark_add_sources(llama-common      common       "dspark/*.cpp")
dspark_add_sources(server-context    tools/server "dspark/guards/*.cpp" "dspark/hooks/*.cpp" "dspark/prompt/*.cpp" "dspark/reply/*.cpp" "dspark/slots/*.cpp")
dspark_add_sources(llama-server-impl tools/server "dspark/apis/*.cpp" "dspark/http/*.cpp" "dspark/router/*.cpp")

if (TARGET cpp-httplib)
    # curl -d sends JSON as a form, so only the limit for all bodies applies. And a client that is cut off while it sends
    # never reads why it was refused.
    get_target_property(definitions cpp-httplib COMPILE_DEFINITIONS)
    list(FILTER definitions EXCLUDE REGEX "^CPPHTTPLIB_FORM_URL_ENCODED_PAYLOAD_MAX_LENGTH=")
    list(APPEND definitions CPPHTTPLIB_FORM_URL_ENCODED_PAYLOAD_MAX_LENGTH=0 CPPHTTPLIB_UNREAD_PAYLOAD_MAX_LENGTH=67108864)
    set_target_properties(cpp-httplib PROPERTIES COMPILE_DEFINITIONS "${definitions}")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/dspark-optimize.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/dspark-runtime.cmake)
