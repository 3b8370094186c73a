//! The choice of depth, against made-up costs.

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::*;

const PROMPT: usize = 400;

fn random_tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(0..300)).collect()
}

/// A prompt, and the same again with one token in forty replaced by two.
fn edit() -> Vec<u32> {
    let prompt = random_tokens(PROMPT, 1);
    let edited = prompt
        .chunks(40)
        .flat_map(|run| [&run[1..], &[900, 901]].concat());
    prompt.iter().copied().chain(edited).collect()
}

/// Decodes `text` after its prompt, where each further row adds `per_row` to a step. Gives the
/// speed as a multiple of plain decoding, and the depth of each step.
fn decode(text: &[u32], per_row: f64, uses_gpu: bool) -> (f64, Vec<usize>) {
    let model = Model::tiny(1000, 0).unwrap();
    let mut speculator = Speculator::new(&model, vec![Box::new(Ngrams::default())], 0);
    speculator.change_plan(uses_gpu);
    let (mut length, mut time, mut depths) = (PROMPT, 0.0, Vec::new());
    while length < text.len() {
        let context = Context {
            id: 1,
            tokens: &text[..length],
            pages: &[],
            keys: &[],
        };
        speculator.follow(context, None);
        let candidate = Candidate {
            context,
            room: MAX_DEPTH,
            replayed: None,
        };
        let draft = speculator.draft(&[candidate]).concat();
        let step = 1.0 + per_row * draft.len() as f64;
        speculator.time_step(1, 1 + draft.len(), Duration::from_secs_f64(step));
        let pairs = draft.iter().zip(&text[length..]);
        length += 1 + pairs.take_while(|(guess, token)| guess == token).count();
        time += step;
        depths.push(draft.len());
    }
    ((text.len() - PROMPT) as f64 / time, depths)
}

#[test]
fn an_edit_is_drafted_as_deep_as_pays() {
    let speeds = [0.05, 0.4, 1.1].map(|per_row| decode(&edit(), per_row, false).0);
    assert!(
        speeds[0] > 3.5 && speeds[1] > 1.5 && speeds[2] > 0.97,
        "{speeds:?}"
    );
}

#[test]
fn text_that_repeats_nothing_costs_next_to_nothing() {
    for per_row in [0.05, 0.4, 1.1] {
        let (speed, _) = decode(&random_tokens(1000, 2), per_row, false);
        assert!(speed > 0.98, "{speed} at {per_row}");
    }
}

#[test]
fn on_a_gpu_no_clock_sways_a_lone_sequence() {
    let [quick, slow] = [0.05, 1.1].map(|per_row| decode(&edit(), per_row, true).1);
    assert!(quick == slow && quick.contains(&MAX_DEPTH));
}

#[test]
fn a_recurrent_state_is_drafted_for_less() {
    let depth = |replayed| {
        let price = Price {
            curve: std::array::from_fn(|extra| 1.0 + 0.2 * extra as f64),
            per_token: 0.0,
            replayed,
        };
        price.choose(&[0.85; MAX_DEPTH], 0).depth
    };
    assert!(depth(None) > depth(Some(0)) && depth(Some(0)) > 0);
    assert_eq!(depth(Some(MAX_DEPTH)), 0);
}
