//! The normal form means what the schema meant.

use super::*;

#[track_caller]
fn check(json: Value, strict: bool, valid: &[&str], invalid: &[&str]) {
    let grammar = for_format(json, strict).unwrap();
    for text in valid {
        assert!(grammar.allows(text), "{text} is refused");
    }
    for text in invalid {
        assert!(!grammar.allows(text), "{text} is allowed");
    }
}

#[test]
fn all_of_and_references_are_merged() {
    let json = json!({
        "$defs": {"a/b": {"properties": {"n": {"type": "number", "minimum": 2}}, "required": ["n"]}},
        "type": "object",
        "allOf": [
            {"$ref": "#/$defs/a~1b"},
            {"properties": {"n": {"type": "integer", "exclusiveMaximum": 5}, "s": {"pattern": "^a"}}},
            {"properties": {"n": true, "s": {"type": "string", "pattern": "z$"}},
             "additionalProperties": false},
        ],
    });
    let invalid = [
        "{}",
        r#"{"n": 1}"#,
        r#"{"n": 5}"#,
        r#"{"n": 2.5}"#,
        r#"{"n": 2, "s": "a"}"#,
        r#"{"n": 2, "s": "z"}"#,
        r#"{"n": 2, "t": 1}"#,
    ];
    check(json, true, &[r#"{"n": 4, "s": "abz"}"#], &invalid);
}

#[test]
fn keywords_beside_a_union_hold_in_every_branch() {
    let json = json!({
        "type": "object", "properties": {"a": {"const": 1}, "b": {"enum": [2, 3]}},
        "additionalProperties": false, "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    });
    let valid = [r#"{"a": 1}"#, r#"{"b": 3}"#];
    check(json, true, &valid, &["{}", r#"{"a": 2}"#, r#"{"b": 1}"#]);
}

#[test]
fn tuples_maps_and_trees() {
    let pair = [json!({"type": "string"}), json!({"type": "boolean"})];
    for json in [
        json!({"type": "array", "items": pair, "additionalItems": false, "minItems": 2}),
        json!({"type": "array", "prefixItems": pair, "minItems": 2, "maxItems": 2}),
    ] {
        let invalid = [r#"["a"]"#, "[true, true]", r#"["a", true, 1]"#];
        check(json, true, &[r#"["a", true]"#], &invalid);
    }
    let map = json!({"type": "object", "patternProperties": {"^x": {"type": "integer"}},
                     "additionalProperties": false, "propertyNames": {"type": "string"}});
    check(
        map,
        true,
        &[r#"{"x1": 1}"#],
        &[r#"{"y": 1}"#, r#"{"x": ""}"#],
    );
    let tree = json!({"type": "array", "items": {"$ref": "#"}});
    check(tree, true, &["[[], [[]]]"], &["[[1]]"]);
}

#[test]
fn pydantics_discriminated_unions_are_strict() {
    let pet = |kind| {
        json!({"type": "object", "required": ["kind"], "additionalProperties": false,
               "properties": {"kind": {"const": kind, "type": "string"}, "friend": {"$ref": "#"}}})
    };
    let json = json!({
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog")},
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    });
    let valid = [r#"{"kind": "cat", "friend": {"kind": "dog"}}"#];
    check(json, true, &valid, &[r#"{"kind": "cow"}"#]);
}

#[test]
fn the_bounds_of_an_int64_are_taken() {
    for strict in [true, false] {
        let json = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
        check(json, strict, &["0", "-1700000000000000000"], &["1.5"]);
        let json = json!({"type": "integer", "minimum": 0, "maximum": u64::MAX});
        check(json, strict, &["1700000000000000000"], &["-1"]);
        let json = json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX});
        check(json, strict, &["-2.5"], &["true"]);
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_if_strict_and_otherwise_passed_over() {
    for (json, valid, invalid) in [
        (
            json!({"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}),
            r#""a-b""#,
            r#""abcd""#,
        ),
        (json!({"type": "string", "format": "path"}), r#""/""#, "1"),
        (json!({"type": "array", "uniqueItems": true}), "[1]", "{}"),
        (json!({"type": "string", "minLength": "1"}), r#""""#, "1"),
        (json!({"type": "str", "enum": ["a"]}), r#""a""#, r#""b""#),
        (
            json!({"type": "array", "items": {"$ref": "a.json"}}),
            "[1]",
            "1",
        ),
        (json!({"type": "object", "required": true}), "{}", "1"),
        (
            json!({"type": "array", "items": {"type": "string"}, "enum": ["a"]}),
            r#"["a"]"#,
            "[1]",
        ),
        (
            json!({"type": "object", "patternProperties": {"^(?!x)": true},
                   "additionalProperties": false}),
            r#"{"a": 1}"#,
            "1",
        ),
        (
            json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}),
            "1.5",
            "null",
        ),
    ] {
        assert!(for_format(json.clone(), true).is_err(), "{json}");
        check(json, false, &[valid], &[invalid]);
    }
}
