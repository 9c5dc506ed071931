// Reductions over a workgroup of THREADS invocations, a power of two. Every invocation must make
// the call, and all get the result as a value that WGSL knows to be uniform.

struct Thread {
    @builtin(local_invocation_index) index: u32,
#if SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
#endif
}

fn add(a: vec4f, b: vec4f) -> vec4f {
    return a + b;
}

#for name, type, join in [("sums", "vec4f", "add"), ("max", "u32", "max")]
var<workgroup> {{name}}_parts: array<{{type}}, THREADS>;

fn workgroup_{{name}}(thread: Thread, value: {{type}}) -> {{type}} {
    #if SUBGROUPS
    let part = subgroup{{join | title}}(value);
    if thread.lane == 0u {
        {{name}}_parts[thread.subgroup] = part;
    }
    workgroupBarrier();
    if thread.index == 0u {
        var total = {{name}}_parts[0];
        for (var i = 1u; i < thread.subgroups; i++) {
            total = {{join}}(total, {{name}}_parts[i]);
        }
        {{name}}_parts[0] = total;
    }
    #else
    {{name}}_parts[thread.index] = value;
    for (var span = THREADS / 2u; span > 0u; span /= 2u) {
        workgroupBarrier();
        let i = thread.index;
        if i < span {
            {{name}}_parts[i] = {{join}}({{name}}_parts[i], {{name}}_parts[i + span]);
        }
    }
    #endif
    return workgroupUniformLoad(&{{name}}_parts[0]);
}
#endfor

// What scales `count` values to a root mean square of 1, from each invocation's sum of squares.
fn inverse_rms(thread: Thread, squares: f32, count: u32, eps: f32) -> f32 {
    return 1.0 / sqrt(workgroup_sums(thread, vec4f(squares)).x / f32(count) + eps);
}
