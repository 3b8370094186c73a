//! How `run` takes a prompt and shows an answer.

use super::*;

#[test]
fn a_prompt_is_a_flag_an_argument_or_piped() {
    let model = checkpoint();
    let expected = &object(model.path(), "run --prompt Hi --max-tokens 1")["prompt_ids"];
    let positional = object(model.path(), "run Hi --max-tokens 1");
    assert_eq!(&positional["prompt_ids"], expected);

    let file = model.path().join("prompt.txt");
    fs::write(&file, "Hi\n").unwrap();
    let mut command = partita(model.path(), "run --json --max-tokens 1");
    let piped = command.stdin(fs::File::open(file).unwrap()).output();
    let piped: Value = serde_json::from_str(&stdout(piped.unwrap())).unwrap();
    assert_eq!(&piped["prompt_ids"], expected);
    assert_refused(model.path(), "run", "give a prompt");
}

#[test]
fn reasoning_stays_out_of_standard_output() {
    let model = checkpoint();
    let template = "{{ messages[0].content }}<think>";
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let arguments = "run Hi --max-tokens 6";
    let answer = object(model.path(), arguments);
    let reasoning = answer["reasoning"].as_str().unwrap();
    assert!(answer["text"] == "" && !reasoning.is_empty(), "{answer}");
    let output = partita(model.path(), arguments).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains(reasoning));
    assert_eq!(stdout(output), "\n");
}

#[test]
fn drafts_are_counted_and_change_no_token() {
    let model = checkpoint();
    let run = "run Hi --max-tokens 12 --temperature 0";
    let plain = object(model.path(), &format!("{run} --speculate off"));
    let drafting = format!(
        "{run} --speculate draft --draft-model {}",
        model.path().display()
    );
    let drafted = object(model.path(), &drafting);
    assert_eq!(drafted["token_ids"], plain["token_ids"]);
    assert!(plain["drafted_tokens"] == 0 && drafted["accepted_tokens"].as_u64() > Some(0));
    assert_eq!(drafted["drafted_tokens"], drafted["accepted_tokens"]);
    assert_refused(model.path(), "run Hi --speculate mtp", "has no MTP layer");
}
