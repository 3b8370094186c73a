// An f16, then words: sixteen of indices, two of high bits, eight of signs and one of scales.
// The last three fill no plane.

fn iq3_s_fetch(block: Block, part: u32) -> Packed {
    let high = block_word(block, 16u + part / 4u) >> (part % 4u * 8u);
    var packed: Packed;
    packed[0] = points_of_four(IQ3_S_GRID, joined(block_word(block, 2u * part), high, 1u));
    packed[1] = points_of_four(IQ3_S_GRID, joined(block_word(block, 2u * part + 1u), high >> 4u, 1u));
    if part < 6u {
        packed[2].x = block_word(block, 18u + part);
    } else {
        let at = 2u + (part - 6u) * 4u;
        packed[2].x = (rest(block, at) & 0xffffu) | (rest(block, at + 2u) << 16u);
    }
    packed[2].y = rest(block, 10u + part / 2u);
    packed[2].z = rest(block, 0u);
    return packed;
}

fn iq3_s_decode(packed: Packed, part: u32) -> Chunk {
    let steps = vec2u((packed[2].y >> (part % 2u * 4u)) & 15u);
    return signed_points(packed, packed[2].x, low_half(packed[2].z), steps);
}
