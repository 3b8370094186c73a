// Sums and maxima over a workgroup, through its memory alone.

var<workgroup> reduced: array<vec4f, THREADS>;

fn reduce(thread: u32, value: vec4f, maximum: bool) -> vec4f {
    workgroupBarrier();
    reduced[thread] = value;
    workgroupBarrier();
    var result = value;
    if thread < 8u {
        for (var i = thread + 8u; i < THREADS; i += 8u) {
            result = select(result + reduced[i], max(result, reduced[i]), maximum);
        }
        reduced[thread] = result;
    }
    workgroupBarrier();
    result = reduced[0];
    for (var i = 1u; i < 8u; i++) {
        result = select(result + reduced[i], max(result, reduced[i]), maximum);
    }
    return result;
}
