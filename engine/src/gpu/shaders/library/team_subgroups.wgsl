// A team is part of a subgroup. It only shuffles: NVIDIA's driver 580 can take the result of one
// `subgroupMin` for that of the next.

fn swap(value: u32, mask: u32) -> u32 {
    return subgroupShuffleXor(value, mask);
}
