//! Binding a rank to a NUMA node. Linux gives a thread memory from the node that it runs on, so
//! binding the threads places the weights too.

use std::fs;

use crate::{Error, Result};

const NODES: &str = "/sys/devices/system/node";

/// The numbers of this machine's NUMA nodes that have cores. Empty where the system lists none.
pub fn numa_nodes() -> Vec<usize> {
    fs::read_to_string(format!("{NODES}/has_cpu")).map_or(Vec::new(), |list| parse_list(&list))
}

/// How many cores a node has, if there is such a node.
pub(crate) fn numa_cores(node: usize) -> Option<usize> {
    let list = fs::read_to_string(format!("{NODES}/node{node}/cpulist")).ok()?;
    Some(parse_list(&list).len()).filter(|&cores| cores > 0)
}

/// The numbers in a list such as `0-3,8`.
fn parse_list(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// Binds this thread, and all that it starts from now on, to the cores of `node`.
#[cfg(target_os = "linux")]
pub(super) fn bind(node: usize) -> Result<()> {
    use rustix::thread::{CpuSet, sched_setaffinity};

    let refusal = |cause: &dyn std::fmt::Display| {
        Error::Settings(format!(
            "cannot bind a rank to NUMA node {node}: {cause}; this machine has the nodes {:?}",
            numa_nodes()
        ))
    };
    let list =
        fs::read_to_string(format!("{NODES}/node{node}/cpulist")).map_err(|e| refusal(&e))?;
    let mut cores = CpuSet::new();
    parse_list(&list)
        .into_iter()
        .filter(|&core| core < CpuSet::MAX_CPU)
        .for_each(|core| cores.set(core));
    sched_setaffinity(None, &cores).map_err(|cause| refusal(&cause))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn bind(_node: usize) -> Result<()> {
    Err(Error::Settings(
        "a rank can be bound to a NUMA node only on Linux".into(),
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_have_ranges_and_single_numbers() {
        assert_eq!(super::parse_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert_eq!(super::parse_list("\n"), [0; 0]);
    }
}
