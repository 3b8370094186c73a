use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

#[test]
fn text_survives_a_round_trip() {
    let every_low_byte: String = ('\0'..='\u{17f}').collect();
    for tokenizer in [byte_level(""), sentence_piece("")] {
        for text in ["", "hi hi", "Zürich 東京 🚆\n", &every_low_byte] {
            assert_eq!(tokenizer.decode(&tokenizer.encode(text).unwrap()), text);
        }
    }
}

#[test]
fn a_character_comes_out_whole() {
    let tokenizer = byte_level("");
    let ids = tokenizer.encode("a🚆").unwrap();
    let mut stream = tokenizer.stream(&[]);
    let pieces: Vec<String> = ids.iter().map(|&id| stream.push(id)).collect();
    assert_eq!(pieces, ["a", "", "", "", "🚆"]);
    assert_eq!(stream.push(ids[1]), "");
    assert_eq!(stream.finish(), "\u{fffd}");
}

#[test]
fn any_tokens_stream_as_their_bytes_decode() {
    let (tokenizer, mut random) = (byte_level(""), StdRng::seed_from_u64(3));
    for _ in 0..500 {
        let ids: Vec<u32> = (0..20).map(|_| random.random_range(0..258)).collect();
        let bytes: Vec<u8> = ids
            .iter()
            .flat_map(|&id| tokenizer.token_bytes(id))
            .copied()
            .collect();
        assert_eq!(tokenizer.decode(&ids), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn special_and_unknown_ids_give_nothing() {
    let tokenizer = byte_level("");
    assert_eq!(tokenizer.len(), 262);
    assert_eq!(
        tokenizer.decode(&[258, 256, 262, u32::MAX, 261]),
        "hi</think>"
    );
    assert_eq!(
        tokenizer.stream(&[]).keeping_special_tokens().push(259),
        "<|im_end|>"
    );
}

#[test]
fn only_the_first_space_of_a_sentence_piece_text_is_dropped() {
    let tokenizer = sentence_piece("");
    let hi = tokenizer.token_id("▁hi").unwrap();
    assert_eq!(tokenizer.decode(&[0, hi, hi]), "hi hi");
    assert_eq!(tokenizer.stream(&[0]).push(hi), "hi");
    assert_eq!(tokenizer.stream(&[0, hi]).push(hi), " hi");
    assert_eq!(tokenizer.token_bytes(hi), b" hi");
}
