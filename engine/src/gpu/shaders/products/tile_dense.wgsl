// The tiles of a dense product.

var<private> first_column: u32;

fn source(token: u32) -> u32 {
    return dense_source(token, first_column);
}

fn destination(token: u32) -> u32 {
    return token;
}

fn start(group: vec3u, thread: u32, worker: u32) {
    let first = group.x * TOKENS;
    let column = group.y * COLUMNS;
    first_column = column;
    let line = dense_line(min(column + thread, dense_rows() - 1u));
    let tokens = min(product.tokens - first, TOKENS);
    run(Job(line, first, tokens, column, dense_rows(), false), thread, worker);
}
