//! Properties of the checks and repairs of both MMAs and of TMEM references.

use std::fmt::Debug;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tilesim_conformance::generate::mma::{
    legal_tcgen05_mma, legal_wgmma, near_tcgen05_mma, near_wgmma,
};
use tilesim_conformance::generate::tmem_ref::{legal_tmem_ref, near_tmem_ref};
use tilesim_isa::Target;
use tilesim_isa::number::{Dtype, Float};
use tilesim_ops::config::mma::{Swizzles, Tcgen05Mma, Wgmma};
use tilesim_ops::config::tmem_ref::TmemRef;
use tilesim_ops::config::{Check, Class, Rule};

const F16: Dtype = Dtype::Float(Float::F16);

fn target(name: &str) -> Target {
    name.parse().unwrap()
}

fn passes_only_on<C: Check>(config: &C, homes: &[&str]) {
    for &target in Target::ALL {
        match config.check(target) {
            Ok(()) => assert!(homes.contains(&target.name), "{target}"),
            Err(error) => {
                assert!(!homes.contains(&target.name), "{error}");
                assert_eq!(error.class(), Class::ValueError);
                assert!(error.to_string().starts_with(&format!("{target} has no")), "{error}");
            }
        }
    }
}

fn repairs_mend_their_rule<C: Check + Debug>(config: &C, target: Target) {
    let Err(error) = config.check(target) else { return };
    assert!(!error.to_string().is_empty());
    for repaired in config.repairs(target, &error) {
        let next = repaired.check(target).err().map(|next| next.name());
        assert_ne!(next, Some(error.name()), "{repaired:?}");
    }
}

fn is_repairable<C: Check>(config: &C, target: Target, steps: u32) -> bool {
    let Err(error) = config.check(target) else { return true };
    let leads_on = |repaired: &C| is_repairable(repaired, target, steps - 1);
    steps > 0 && config.repairs(target, &error).iter().any(leads_on)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn legal_configs_pass_only_on_their_own_chip(
        hopper in legal_wgmma(), blackwell in legal_tcgen05_mma(), tmem in legal_tmem_ref(),
    ) {
        passes_only_on(&hopper, &["h100"]);
        let is_integer = matches!(blackwell.operands.acc_dtype, Dtype::Int(_));
        passes_only_on(&blackwell, if is_integer { &["b200"] } else { &["b200", "b300"] });
        passes_only_on(&tmem, &["b200", "b300"]);
    }

    #[test]
    fn any_config_is_checked_and_its_repairs_mend_the_rule(
        hopper in near_wgmma(8), blackwell in near_tcgen05_mma(8), tmem in near_tmem_ref(6),
    ) {
        repairs_mend_their_rule(&hopper, target("h100"));
        repairs_mend_their_rule(&blackwell, target("b200"));
        repairs_mend_their_rule(&tmem, target("b200"));
    }

    #[test]
    fn repairs_lead_from_a_near_miss_to_a_legal_wgmma(config in near_wgmma(1)) {
        prop_assert!(is_repairable(&config, target("h100"), 4));
    }

    #[test]
    fn repairs_lead_from_a_near_miss_to_a_legal_tcgen05_mma(config in near_tcgen05_mma(1)) {
        prop_assert!(is_repairable(&config, target("b200"), 4));
    }

    #[test]
    fn repairs_lead_from_a_near_miss_to_a_legal_tmem_ref(config in near_tmem_ref(1)) {
        prop_assert!(is_repairable(&config, target("b200"), 4));
    }
}

#[test]
fn an_undeclared_swizzle_is_the_widest_that_fits() {
    let bare = Wgmma { lhs_swizzle: None, rhs_swizzle: None, ..Wgmma::new(64, 32, 64, F16) };
    assert_eq!(bare.swizzles(target("h100")), Ok(Swizzles { lhs: Some(64), rhs: 64 }));
    // Blackwell's operands are inferred apart, and 64 rows halve the room along n.
    let swizzles = Tcgen05Mma::from(bare).swizzles(target("b200"));
    assert_eq!(swizzles, Ok(Swizzles { lhs: Some(128), rhs: 32 }));
}

#[test]
fn the_first_repair_is_the_nearest_legal_size() {
    let mma = Wgmma { rhs_transpose: true, ..Wgmma::new(64, 320, 64, F16) };
    let error = mma.check(target("h100")).unwrap_err();
    assert_eq!(mma.repairs(target("h100"), &error)[0], Wgmma { n: 256, ..mma });
}

fn verdict<C: Check + DeserializeOwned>(record: &Value) -> Option<(Value, String)> {
    let mut fields = record.as_object().unwrap().clone();
    fields.retain(|key, _| !["id", "op", "target", "expect"].contains(&&**key));
    let config: C = serde_json::from_value(fields.into()).unwrap();
    let error = config.check(target(record["target"].as_str().unwrap())).err()?;
    Some((json!(error.class()), error.to_string()))
}

/// What JAX 0.11.2's lowering answered on a CPU, for rules that the golden verdicts do not reach:
/// inferred swizzles, column slices, batches, and TMEM counted in steps of 8 columns.
#[test]
fn rare_cases_get_the_answers_of_jax() {
    for line in include_str!("mma_checks.jsonl").lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        let refusal = match record["op"].as_str().unwrap() {
            "wgmma" => verdict::<Wgmma>(&record),
            "tcgen05_mma" => verdict::<Tcgen05Mma>(&record),
            _ => verdict::<TmemRef>(&record),
        };
        let expect = &record["expect"];
        assert_eq!(expect["ok"], refusal.is_none(), "{line}");
        let Some((class, message)) = refusal else { continue };
        assert_eq!(class, expect["class"], "{line}");
        assert_eq!(message, expect["message"].as_str().unwrap_or(&message), "{line}");
        assert!(message.starts_with(expect["message_prefix"].as_str().unwrap_or("")), "{line}");
    }
}
