// The pipe of kernel_variants.py. Kernels run in a program rather than a library, so that QEMU can run them.
//
// A call is its name, its numbers, and its arrays, each after its size. The answer is the array of outputs.
#pragma once

#include <algorithm>
#include <iostream>
#include <map>
#include <string>
#include <vector>

struct alignas(64) line {
    char bytes[64];
};

// Filled with NaN, so that reading what was never written shows.
inline std::vector<line> scratch(size_t n_bytes) {
    line poison;
    std::fill(poison.bytes, poison.bytes + 64, '\xff');
    return std::vector<line>(n_bytes / 64 + 1, poison);
}

inline int number() {
    int value = 0;
    std::cin >> value;
    std::cin.get();
    return value;
}

template <typename T> std::vector<T> array() {
    std::vector<T> values(number() / sizeof(T));
    std::cin.read(reinterpret_cast<char *>(values.data()), values.size() * sizeof(T));
    return values;
}

template <typename T> char * bytes(std::vector<T> & values) {
    return reinterpret_cast<char *>(values.data());
}

inline void answer_calls(const char * variant, const std::map<std::string, std::vector<float> (*)()> & functions) {
    std::ios::sync_with_stdio(false);
    std::cout << variant << std::endl;
    for (std::string name; std::cin >> name;) {
        std::vector<float> outputs = functions.at(name)();
        std::cout.write(bytes(outputs), outputs.size() * sizeof(float)).flush();
    }
}
