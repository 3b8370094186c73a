//! Test bodies that every kind of device must pass. A device's module runs them with
//! `crate::conformance::suite!(test_devices);`.

pub(crate) mod checkpoints;
pub(crate) mod grouped;
pub(crate) mod mixers;
pub(crate) mod mtp;
pub(crate) mod sparse;

macro_rules! suite {
    ($devices:path) => {
        $crate::conformance::suite!($devices;
            grouped::float_experts_equal_the_naive_operation => float_experts,
            grouped::quantised_experts_equal_the_naive_operation => quantised_experts,
            grouped::reduced_partials_equal_the_whole => reduced_partials,
            grouped::heads_equal_the_naive_product => heads,
            checkpoints::safetensors_agree_with_transformers => tiny_safetensors,
            checkpoints::gguf_agrees_with_transformers => tiny_gguf,
            checkpoints::sequences_in_one_batch_stay_apart => ragged_batches,
            checkpoints::stages_and_divided_heads_equal_the_whole => stages_and_heads,
            checkpoints::open_steps_do_not_disturb_each_other => interleaved_steps,
            checkpoints::quantised_heads_are_cut_between_blocks => quantised_heads,
            mtp::layers_agree_with_llama_cpp => mtp_layers,
            mixers::q8_caches_are_small_and_close_to_f16 => q8_cache,
            mixers::delta_rules_divide_by_key_heads => divided_delta_rules,
            sparse::safetensors_agree_with_transformers => sparse_safetensors,
            sparse::stages_and_divided_heads_equal_the_whole => sparse_stages_and_heads,
            sparse::a_sequence_resumes_from_a_saved_state => sparse_resumed,
            sparse::a_delta_rule_takes_its_inputs_apart_too => delta_inputs_apart,
        );
    };
    ($devices:path; $($module:ident::$body:ident => $name:ident,)*) => {$(
        #[test]
        fn $name() {
            $crate::conformance::$module::$body(&$devices());
        }
    )*};
}
pub(crate) use suite;
