// How the kernels divide their work. Read by the kernels and by the host that launches them.

CONSTANT uint MAX_BUFFERS   = 9;
CONSTANT uint MAX_ARGUMENTS = 16;
CONSTANT uint MAX_GROUPS    = 65535;  // along one axis of a grid

// The values of FORMAT.
CONSTANT uint FORMAT_W4   = 0;
CONSTANT uint FORMAT_W6   = 1;
CONSTANT uint FORMAT_Q4_0 = 2;
CONSTANT uint FORMAT_Q5_0 = 3;
CONSTANT uint FORMAT_Q8_0 = 4;
CONSTANT uint N_FORMATS   = 5;  // of weights
CONSTANT uint FORMAT_F16  = 5;  // only of a cache

CONSTANT uint MAX_COUNT = 8;  // tokens that share a read of the weights, or queries that share a team of `attend`

CONSTANT uint LANE_VALUES  = 32;
CONSTANT uint LANE_VECTORS = 3;   // a rounded input: two of codes, and one for its scale and sum
CONSTANT uint LANE_THREADS = 64;  // in a workgroup that gives each thread one lane
CONSTANT uint Q8_0_WORDS   = 17;  // 16-bit words in a block, which is one lane

CONSTANT uint MATVEC_ROWS  = 8;
CONSTANT uint MATMUL_TILE  = 64;  // rows, and tokens
CONSTANT uint MATMUL_DEPTH = 2;   // lanes of each at a time, which gives every thread one to load

// The values of FORMAT in `quantize`.
CONSTANT uint SOURCE_GIVEN         = 0;
CONSTANT uint SOURCE_NORM          = 1;
CONSTANT uint SOURCE_WEIGHTED_NORM = 2;
CONSTANT uint SOURCE_SWIGLU        = 3;
CONSTANT uint N_SOURCES            = 4;

CONSTANT uint QUANTIZE_LANES = 64;               // that a workgroup rounds at a time
CONSTANT uint STAGED_LANE    = LANE_VALUES + 4;  // floats in shared memory, which spreads lanes over its banks

CONSTANT uint ATTEND_TEAMS   = 8;
CONSTANT uint SPAN_KEYS      = 128;  // also the largest head
CONSTANT uint PARTIAL_VALUES = 4;    // where they start in what a span gives, see partial.inc

CONSTANT uint CHAIN_THREADS    = 256;
CONSTANT uint CHAIN_CANDIDATES = 1024;

CONSTANT float LOWEST = -1e30f;  // for minus infinity, which drivers may assume away

// How a row's token is drawn, in 32-bit words.
CONSTANT uint DRAW_KEY_LOW     = 0;
CONSTANT uint DRAW_KEY_HIGH    = 1;
CONSTANT uint DRAW_TEMPERATURE = 2;
CONSTANT uint DRAW_TOP_K       = 3;
CONSTANT uint DRAW_TOP_P       = 4;
CONSTANT uint DRAW_MIN_P       = 5;
CONSTANT uint DRAW_FIELDS      = 6;

// What was drawn, in floats.
CONSTANT uint PICK_TOKEN      = 0;  // -1 if no score was finite
CONSTANT uint PICK_MARGIN     = 1;
CONSTANT uint PICK_CONFIDENCE = 2;  // without the head's bias
CONSTANT uint PICK_FIELDS     = 3;
