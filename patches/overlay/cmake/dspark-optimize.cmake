# Most of the compile time goes to optimising code that runs once per request, or never. The last -O flag wins.
if (MSVC OR NOT CMAKE_BUILD_TYPE STREQUAL "Release")
    return()
endif()

foreach (target llama-common server-context llama-server-impl cpp-httplib llama-imatrix llama-quantize-impl)
    if (TARGET ${target})
        target_compile_options(${target} PRIVATE -O1)
    endif()
endforeach()

# none of our models takes images or audio
if (TARGET mtmd)
    target_compile_options(mtmd PRIVATE -O0)
endif()

# these walk the vocabulary or the context for every token
if (TARGET llama-common)
    foreach (name sampling reasoning-budget ngram-map dspark-sampling dspark-chain dspark-context)
        set_property(SOURCE common/${name}.cpp TARGET_DIRECTORY llama-common APPEND PROPERTY COMPILE_OPTIONS -O3)
    endforeach()
endif()
