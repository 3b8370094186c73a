//! The conformance tests check these mixers as a whole against transformers.

use proptest::prelude::*;

use super::indexer::choose_best;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_best_scores_are_chosen_and_of_equals_the_first(
        scores in prop::collection::vec(prop::sample::select(vec![-2.5, -1.0, -0.0, 0.0, 1e-9, 3.0]), 9..40),
        budget in 1..9usize,
    ) {
        let scores: Vec<f32> = scores;
        let mut expected = Vec::from_iter(0..scores.len() as u32);
        expected.sort_by(|&a, &b| scores[b as usize].partial_cmp(&scores[a as usize]).unwrap());
        expected.truncate(budget);
        expected.sort();
        let mut found = vec![0; budget];
        choose_best(scores.into_iter(), &mut found);
        prop_assert_eq!(found, expected);
    }
}
