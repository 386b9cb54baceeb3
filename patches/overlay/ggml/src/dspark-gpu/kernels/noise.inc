// common/dspark/sampling/noise.h in 32-bit words, as not every device has wider ones.

struct wide {
    uint low;
    uint high;
};

FUNCTION wide wide_of(uint high, uint low) {
    wide result;
    result.low  = low;
    result.high = high;
    return result;
}

FUNCTION wide plus(wide a, wide b) {
    return wide_of(a.high + b.high + (a.low + b.low < a.low ? 1u : 0u), a.low + b.low);
}

FUNCTION wide times(wide a, wide b) {
    return wide_of(high_product(a.low, b.low) + a.low * b.high + a.high * b.low, a.low * b.low);
}

FUNCTION wide folded(wide a, uint shift) {
    return wide_of(a.high ^ a.high >> shift, a.low ^ (a.low >> shift | a.high << (32 - shift)));
}

FUNCTION float exponential(wide key, uint token) {
    wide x = plus(key, times(wide_of(0x9e3779b9u, 0x7f4a7c15u), wide_of(0u, token + 1)));
    x      = times(folded(x, 30u), wide_of(0xbf58476du, 0x1ce4e5b9u));
    x      = times(folded(x, 27u), wide_of(0x94d049bbu, 0x133111ebu));
    x      = folded(x, 31u);

    // winners have small values, where a float's logarithm of 1 - u has no digits left
    const float unit = 1.0f / 4294967296.0f;
    const float u    = (float(x.high) + (float(x.low) + 0.5f) * unit) * unit;
    return u < 0.03125f ? u * (1.0f + u * (0.5f + u * (1.0f / 3.0f + u * 0.25f))) : -log((float(~x.high) + 0.5f) * unit);
}
