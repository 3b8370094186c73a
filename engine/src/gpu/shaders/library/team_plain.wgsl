// A team of one thread has nobody to swap with.

fn swap(value: u32, mask: u32) -> u32 {
    return value;
}
