//! Replays verdicts: configs, each with the answer that JAX or the TPU compiler gave.

use serde::Deserialize;
use tilesim_ops::config::tpu_pipeline::{Bytes, TpuPipelineError};
use tilesim_ops::config::{Operation, Refusal, Rule};
use tilesim_ops::read::{ConfigFile, Syntax};

use crate::family::Record;
use crate::{Miss, Outcome};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expect {
    ok: bool,
    class: Option<String>,
    message: Option<String>,
    message_prefix: Option<String>,
    vmem_bytes: Option<u64>,
    reported: Option<Reported>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reported {
    size: String,
    limit: String,
    excess: String,
}

pub(crate) fn replay(record: &Record) -> Outcome {
    let expect = record.fields.get("expect");
    let expect = expect.ok_or_else(|| Miss::Damaged("missing field `expect`".into()))?;
    let expect = Expect::deserialize(expect).map_err(|it| Miss::Damaged(it.to_string()))?;
    // As `tilesim check` reads it, which names the field that is wrong.
    let file = ConfigFile::new(record.fields.to_string().as_bytes(), Some(Syntax::Json));
    let first = file.records(None).next().expect("there is a record or an error");
    let config = first.map_err(|error| Miss::Damaged(error.cause))?.config;
    let has_text = expect.message.is_some() || expect.message_prefix.is_some();
    if expect.ok == expect.class.is_some() || (expect.ok && has_text) {
        return Err(Miss::Damaged("a refusal has a `class`, and `ok` has no class or text".into()));
    }

    let refusal = config.check().err();
    let class = refusal.as_ref().map(|refusal| refusal.class().to_string());
    let message = refusal.as_ref().map(Refusal::to_string).unwrap_or_default();
    if class != expect.class
        || expect.message.as_ref().is_some_and(|expected| message != *expected)
        || expect.message_prefix.as_ref().is_some_and(|prefix| !message.starts_with(prefix))
    {
        let text = expect.message.or(expect.message_prefix.map(|prefix| prefix + "..."));
        let (expected, actual) = (answer(expect.class, text), answer(class, Some(message)));
        return Err(Miss::Differs(format!("expected {expected}, actual {actual}")));
    }

    let vmem_bytes = match &config.operation {
        Operation::TpuPipeline(pipeline) => Some(pipeline.vmem_bytes()),
        _ => None,
    };
    let reported = match refusal {
        Some(Refusal::TpuPipeline(TpuPipelineError::OverLimit { size, limit })) => {
            let [size, limit, excess] =
                [size, limit, Bytes(size.0 - limit.0)].map(|b| b.to_string());
            Some(Reported { size, limit, excess })
        }
        _ => None,
    };
    agree("vmem_bytes", expect.vmem_bytes, vmem_bytes)?;
    agree("reported", expect.reported, reported)
}

fn answer(class: Option<String>, text: Option<String>) -> String {
    match (class, text) {
        (None, _) => "ok".into(),
        (Some(class), None) => class,
        (Some(class), Some(text)) => format!("{class} {text:?}"),
    }
}

/// Compares a key that a record may leave out.
fn agree<T: PartialEq + std::fmt::Debug>(
    key: &str,
    expected: Option<T>,
    actual: Option<T>,
) -> Outcome {
    match expected {
        Some(expected) if actual.as_ref() != Some(&expected) => {
            let actual = actual.map_or("none".into(), |actual| format!("{actual:?}"));
            Err(Miss::Differs(format!("{key}: expected {expected:?}, actual {actual}")))
        }
        _ => Ok(()),
    }
}
