# OpenAI's, Anthropic's and Ollama's APIs, as translators around the server's own routes.
foreach (name arguments completions embeddings errors exchange fields history inner-server model-file page reply request
              routes chat-reply chat-request messages-reply messages-request responses-reply
              responses-request ollama-models ollama-reply ollama-request)
    target_sources(llama-server-impl PRIVATE ${CMAKE_CURRENT_LIST_DIR}/${name}.cpp)
    set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/${name}.cpp PROPERTIES UNITY_GROUP apis)
endforeach()
