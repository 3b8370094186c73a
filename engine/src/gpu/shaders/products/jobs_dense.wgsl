// The jobs of a dense product.

fn job_of(group: vec3u) -> Job {
    let first = group.x * TOKENS;
    return Job(0u, first, min(product.tokens - first, TOKENS), group.y * COLUMNS, dense_rows(), false);
}

fn line_of(job: Job, column: u32, is_gate: bool) -> Line {
    return dense_line(column);
}

fn source(job: Job, token: u32) -> u32 {
    return dense_source(job.first + token, job.column, BY_HEADS == 1u);
}

fn destination(job: Job, token: u32) -> u32 {
    return job.first + token;
}
