// llama.cpp's NFD keeps only a syllable's first letter, so a WordPiece model would embed Korean as other text.
#include "dspark/hooks.h"

std::vector<uint32_t> dspark::hooks::decompose_hangul(const std::vector<uint32_t> & characters) {
    constexpr uint32_t N_LEADS = 19, N_VOWELS = 21, N_TAILS = 28;  // the first tail is none

    std::vector<uint32_t> letters;
    for (const uint32_t character : characters) {
        if (const uint32_t syllable = character - 0xAC00; syllable < N_LEADS * N_VOWELS * N_TAILS) {
            letters.insert(letters.end(),
                           { 0x1100 + syllable / N_TAILS / N_VOWELS, 0x1161 + syllable / N_TAILS % N_VOWELS });
            letters.insert(letters.end(), syllable % N_TAILS != 0, 0x11A7 + syllable % N_TAILS);
        } else {
            letters.push_back(character);
        }
    }
    return letters;
}
