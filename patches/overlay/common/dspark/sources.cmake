# Schemas, and MiniCPM5's tool calls. The paths are relative to common/.
set(DSPARK_COMMON_SOURCES dspark-matcher.cpp dspark-pattern.cpp dspark-regex.cpp)
foreach (name document formats grammar numbers outline python-literal rules shapes validator values)
    list(APPEND DSPARK_COMMON_SOURCES dspark/schema/${name}.cpp)
endforeach()
foreach (name minicpm5 minicpm5-grammar minicpm5-reply reply-check)
    list(APPEND DSPARK_COMMON_SOURCES dspark/chat/${name}.cpp)
endforeach()
target_sources(${TARGET} PRIVATE ${DSPARK_COMMON_SOURCES})
