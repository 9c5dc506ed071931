// `ops::Rope`.

// Two angles in each: cosine, sine, cosine, sine.
var<storage, read> angles: array<vec4f>;

// V4's rotation of values `4 * quad..` of a vector of `quads`. A `direction` of -1 undoes it.
fn rope(values: vec4f, quad: u32, quads: u32, position: u32, direction: f32) -> vec4f {
    let rotary_quads = params.pairs / 2u;
    if quad + rotary_quads < quads {
        return values;
    }
    let angle = angles[position * rotary_quads + quad + rotary_quads - quads];
    let sines = angle.yyww * vec4f(-1.0, 1.0, -1.0, 1.0) * direction;
    return values * angle.xxzz + values.yxwz * sines;
}
