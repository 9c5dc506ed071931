// One vector of WIDTH values in workgroup memory, to be stored in a cache or multiplied by its
// keys.

const QUADS = WIDTH / 4u;

var<workgroup> vector: array<vec4f, QUADS>;

// Applies `ops::hadamard` if the format asks for it. Each invocation has written quads `index`,
// `index + THREADS` and so on; afterwards all may read any.
fn finish_vector(index: u32) {
#if ROTATED
    for (var quad = index; quad < QUADS; quad += THREADS) {
        let v = vector[quad];
        let pairs = v.xxzz + v.yyww * vec4f(1.0, -1.0, 1.0, -1.0);
        vector[quad] = pairs.xyxy + pairs.zwzw * vec4f(1.0, 1.0, -1.0, -1.0);
    }
    for (var span = 1u; span < HADAMARD_BLOCK / 4u; span *= 2u) {
        workgroupBarrier();
        let divisor = select(1.0, sqrt(f32(HADAMARD_BLOCK)), span == HADAMARD_BLOCK / 8u);
        for (var pair = index; pair < QUADS / 2u; pair += THREADS) {
            let low = pair * 2u - (pair & (span - 1u));
            let a = vector[low];
            let b = vector[low + span];
            vector[low] = (a + b) / divisor;
            vector[low + span] = (a - b) / divisor;
        }
    }
#endif
    workgroupBarrier();
}
