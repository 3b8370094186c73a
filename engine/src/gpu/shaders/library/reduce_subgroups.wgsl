// Sums and maxima over a workgroup, with shuffles. SUBGROUP is the least size that one can have.

var<workgroup> reduced: array<vec4f, SUBGROUPS>;

fn reduce(thread: u32, value: vec4f, maximum: bool) -> vec4f {
    var result = value;
    for (var step = 0u; step < SHUFFLES; step++) { // unrolled
        let other = subgroupShuffleXor(result, 1u << step);
        result = select(result + other, max(result, other), maximum);
    }
    workgroupBarrier();
    if thread % SUBGROUP == 0u {
        reduced[thread / SUBGROUP] = result;
    }
    workgroupBarrier();
    result = reduced[0];
    for (var i = 1u; i < SUBGROUPS; i++) {
        result = select(result + reduced[i], max(result, reduced[i]), maximum);
    }
    return result;
}
