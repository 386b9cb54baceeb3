// 32 quantized values with one scale: the unit of every product.

struct lane {
    uvec4 first;  // codes 0 to 15, a byte each
    uvec4 second;
    float scale;
    float offset;  // of weights, the zero point; of inputs, the sum of the codes
};

FUNCTION lane lane_of(uvec4 first, uvec4 second, uvec4 rest) {
    lane result;
    result.first  = first;
    result.second = second;
    result.scale  = uintBitsToFloat(rest.x);
    result.offset = uintBitsToFloat(rest.y);
    return result;
}

FUNCTION uvec4 rest_of(lane values) {
    return uvec4(floatBitsToUint(values.scale), floatBitsToUint(values.offset), 0u, 0u);
}

// The inner fma is exact, and a compiler may reorder nothing else.
FUNCTION float add_product(float sum, lane weight, lane value) {
    DOT_SUM codes = DOT_SUM(0);
    UNROLL for (uint i = 0; i < 4; ++i) {
        codes = dot4(weight.first[i], value.first[i], codes);
        codes = dot4(weight.second[i], value.second[i], codes);
    }
    PRECISE float result = fma(weight.scale * value.scale, fma(-weight.offset, value.offset, float(codes)), sum);
    return result;
}
