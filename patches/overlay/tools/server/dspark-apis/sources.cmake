# Chat Completions, Responses and Anthropic Messages, as translators around the server's own chat route.
foreach (name arguments errors fields reply request routes
              chat-reply chat-request messages-reply messages-request responses-reply responses-request)
    target_sources(llama-server-impl PRIVATE ${CMAKE_CURRENT_LIST_DIR}/${name}.cpp)
    set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/${name}.cpp PROPERTIES UNITY_GROUP apis)
endforeach()
