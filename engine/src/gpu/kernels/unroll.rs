//! Unrolls the loops that a shader marks, for which WGSL has no attribute. A driver that leaves
//! one rolled moves its arrays from registers to memory.

/// Replaces each `for (var i = 0u; i < BOUND; i++) { // unrolled`, up to the closing brace of the
/// same indentation, with copies of its body. `BOUND` is a number or one of `constants`.
pub(super) fn unroll(source: &str, constants: &[(&str, u32)]) -> String {
    let mut unrolled = String::new();
    let mut lines = source.split_inclusive('\n');
    while let Some(line) = lines.next() {
        let Some((indent, counter, bound)) = marked_loop(line) else {
            unrolled += line;
            continue;
        };
        let named = constants
            .iter()
            .find(|(name, _)| *name == bound)
            .map(|(_, value)| *value);
        let bound = named.or_else(|| bound.strip_suffix('u')?.parse().ok());
        let is_end = |line: &str| line.trim_end().strip_prefix(indent) == Some("}");
        let body: String = lines.by_ref().take_while(|line| !is_end(line)).collect();
        let body = unroll(&body, constants);
        for value in 0..bound.expect("an unrolled loop's bound is known to the host") {
            unrolled += &format!("{indent}{{ const {counter} = {value}u;\n{body}{indent}}}\n");
        }
    }
    unrolled
}

fn marked_loop(line: &str) -> Option<(&str, &str, &str)> {
    let (indent, header) = line
        .trim_end()
        .strip_suffix("{ // unrolled")?
        .split_once("for (var ")?;
    let (counter, rest) = header.split_once(" = 0u; ")?;
    Some((
        indent,
        counter,
        rest.split_once(" < ")?.1.split_once(';')?.0,
    ))
}
